"""Stands in for autograd's engine, to act when a backward begins."""

from collections.abc import Callable
from typing import Any

from torch.autograd import Variable

from .._torch_compat import ENGINE_ATTRIBUTE, Engine, hidden_from_dynamo

Backward = Callable[..., Any]


@hidden_from_dynamo
def _ask(stand_in: "EngineStandIn") -> Backward:
    run_backward: Backward = stand_in.beneath.run_backward
    return stand_in.wrap(run_backward) if stand_in.active else run_backward


class EngineStandIn(Engine):  # type: ignore[misc]  # Dynamo insists on a subclass
    """`wrap` is given the function that runs a backward, and returns the one to call."""

    def __new__(cls, wrap: Callable[[Backward], Backward]) -> "EngineStandIn":
        return super().__new__(cls)  # type: ignore[no-any-return]

    def __init__(self, wrap: Callable[[Backward], Backward]) -> None:
        self.wrap, self.active = wrap, False
        self.beneath: Any = None

    @property
    def run_backward(self) -> Backward:  # a property, so that no frame of ours need stay on the stack
        return _ask(self)

    @property
    def original(self) -> Any:
        return getattr(self.beneath, "original", self.beneath)

    def step_in(self) -> None:
        engine = top = getattr(Variable, ENGINE_ATTRIBUTE)
        while isinstance(engine, EngineStandIn) and engine is not self:
            engine = engine.beneath
        if engine is not self:
            self.beneath = top
            setattr(Variable, ENGINE_ATTRIBUTE, self)
        self.active = True

    def step_aside(self) -> None:
        """If it lies under another, it stays there and does nothing until that one goes."""
        self.active = False
        while isinstance(top := getattr(Variable, ENGINE_ATTRIBUTE), EngineStandIn) and not top.active:
            setattr(Variable, ENGINE_ATTRIBUTE, top.beneath)
