"""One proxy for autograd's engine, through which guards act before and after each backward pass.

`Tensor.backward`, `torch.autograd.backward` and `torch.autograd.grad` all look the engine up at every call. So a proxy
there sees every pass, whichever names the program imported before gpuguard started.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple, Protocol

from torch.autograd import Variable

from .._guard import hide_own_frames
from .._patch import Patches
from . import clock
from .private.autograd import ENGINE_ATTRIBUTE, Engine, is_being_traced, pending_backward
from .private.dynamo import hidden_from_dynamo, skipped_by_dynamo
from .private.state import in_backward
from .torch_frames import is_inferring_pipeline_shapes

#: Called when the engine has finished, with the exception that is on its way out, if there is one.
AfterBackward = Callable[[BaseException | None], None]
_BeforeBackward = Callable[["Backward"], AfterBackward | None]


class Backward(NamedTuple):
    """A backward pass that is about to run, as the arguments of the engine's `run_backward`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: Whether the clock has counted it.
    is_step: bool
    #: Whether a library has called the engine itself, and so has passed by torch's checks of the roots. Megatron does
    #: that after it has replaced the data of each root with one uninitialized number.
    is_direct: bool

    @property
    def roots(self) -> Sequence[Any]:
        """The tensors, or gradient edges, at which the pass starts."""
        return self.args[0] if self.args else self.kwargs.get("tensors", ())  # type: ignore[no-any-return]

    @property
    def is_grad(self) -> bool:
        """Whether this is `torch.autograd.grad`, which returns the gradients. It is unknown for a direct call."""
        return not self.kwargs.get("accumulate_grad")


class BackwardListener(Protocol):
    """Whatever a listener raises comes out of the user's `backward()`, so it must contain its own bugs."""

    def is_interested(self) -> bool:
        """Return whether to be called for the pass that is starting. If nobody is, it runs as without gpuguard."""

    def before_backward(self, backward: Backward) -> AfterBackward | None:
        """Act before the engine runs, and return what to call after it."""


@hidden_from_dynamo
def _call_hidden(callback: Callable[[Any], Any], argument: object) -> Any:
    return callback(argument)


@skipped_by_dynamo
def _run_backward(
    run: Callable[..., Any], listeners: Sequence[_BeforeBackward], facts: tuple[bool, bool], *args: Any, **kwargs: Any
) -> Any:
    """Run the engine between the listeners' callbacks, which nest as `with` blocks do."""
    __tracebackhide__ = True
    try:
        after = _call_hidden(listeners[0], Backward(args, kwargs, *facts))
        try:
            if len(listeners) > 1:
                gradients = _run_backward(run, listeners[1:], facts, *args, **kwargs)
            else:
                gradients = run(*args, **kwargs)
        except BaseException as error:
            if after:
                _call_hidden(after, error)
            raise
        if after:
            _call_hidden(after, None)
        return gradients
    except BaseException as error:
        hide_own_frames(error)
        raise


@hidden_from_dynamo
def _choose_run_backward(proxy: "EngineProxy", caller: FrameType) -> Callable[..., Any]:
    run: Callable[..., Any] = proxy.engine.run_backward
    is_step = not (in_backward() or is_being_traced() or is_inferring_pipeline_shapes())
    clock.backward_passes += is_step
    facts = (is_step, caller.f_globals.get("__name__") not in ("torch.autograd", "torch.autograd.graph"))
    interested: list[_BeforeBackward]
    interested = [listener.before_backward for listener in proxy.shared.listeners if listener.is_interested()]
    arguments = pending_backward(caller) if len(interested) == 1 else None
    if arguments is not None:
        # torch's warnings from backward name the innermost Python frame, and filters match its module. So a lone
        # listener acts now, and if it has nothing to do afterwards, the engine runs with no frame of ours around it.
        after = interested[0](Backward(*arguments, *facts))
        interested = [lambda _: after] if after else []
    return functools.partial(_run_backward, run, interested, facts) if interested else run


class EngineProxy(Engine):  # type: ignore[misc]  # Dynamo accepts only an instance of torch's own class.
    def __init__(self, engine: Any, shared: "SharedEngine") -> None:
        self.engine = engine
        self.shared = shared

    @property
    @skipped_by_dynamo
    def run_backward(self) -> Callable[..., Any]:
        """It is a property, so that a pass in which no listener is interested has no frame of ours on its stack."""
        __tracebackhide__ = True
        try:
            return _choose_run_backward(self, sys._getframe(1))
        except BaseException as error:
            hide_own_frames(error)
            raise


class SharedEngine:
    """Keeps the proxy in place for as long as any guard listens."""

    def __init__(self) -> None:
        #: The outermost comes first. The tuple is replaced and never changed, since other threads may be reading it.
        self.listeners: tuple[BackwardListener, ...] = ()
        #: torch's own engine, for a pass that no listener should see.
        self.original: Any = getattr(Variable, ENGINE_ATTRIBUTE)
        self._patches = Patches()

    def add(self, listener: BackwardListener, *, outermost: bool = False) -> None:
        """Start calling a listener. The outermost is the first to be called before a pass, and the last after it."""
        if listener not in self.listeners:
            self.listeners = (listener, *self.listeners) if outermost else (*self.listeners, listener)
        self._patches.replace(Variable, ENGINE_ATTRIBUTE, lambda engine: EngineProxy(engine, self))
        clock.is_running = True

    def remove(self, listener: BackwardListener) -> None:
        self.listeners = tuple(other for other in self.listeners if other is not listener)
        if not self.listeners:
            self._patches.restore()
            clock.is_running = False

    def after_fork(self) -> None:
        clock.backward_passes = 0
