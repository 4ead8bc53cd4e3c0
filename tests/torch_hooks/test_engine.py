"""The proxy for autograd's engine, which several guards share."""

import traceback

import pytest
import torch
from helpers import ROOT
from torch.utils.checkpoint import checkpoint

from gpuguard._torch import clock
from gpuguard._torch.engine import SharedEngine


class Listener:
    def __init__(self, name, events, interested=True, refusal=None):
        self.name = name
        self.events = events
        self.interested = interested
        self.refusal = refusal
        self.passes = []

    def is_interested(self):
        return self.interested

    def before_backward(self, backward):
        self.events.append(f"before {self.name}")
        self.passes.append((backward.roots, backward.is_grad, backward.is_step))
        if self.refusal:
            raise self.refusal
        return lambda error: self.events.append(f"after {self.name}: {error!r}")


def leaf():
    return torch.ones((), requires_grad=True)


def test_listeners_nest_around_the_pass_and_the_proxy_goes_with_the_last():
    engine, events, x = SharedEngine(), [], leaf()
    inner, outer = Listener("inner", events), Listener("outer", events)
    x.register_hook(lambda _: events.append("pass"))
    engine.add(inner)
    engine.add(outer, outermost=True)
    engine.add(inner)
    (3 * x).backward()
    assert events == ["before outer", "before inner", "pass", "after inner: None", "after outer: None"]
    assert x.grad == 3
    engine.remove(outer)
    assert torch.autograd.Variable._execution_engine is not engine.original
    engine.remove(inner)
    assert torch.autograd.Variable._execution_engine is engine.original


def test_a_listener_sees_the_roots_and_the_kind_of_pass():
    engine, listener, x = SharedEngine(), Listener("only", []), leaf()
    engine.add(listener)
    loss = checkpoint(torch.exp, x, use_reentrant=True)
    loss.backward()
    assert torch.autograd.grad(2 * x, x) == (2,)
    assert listener.passes[0][0][0] is loss
    assert [kind for _, *kind in listener.passes] == [[False, True], [False, False], [True, True]]


def test_an_error_before_the_pass_stops_it_and_ends_at_the_programs_call():
    engine, events, x = SharedEngine(), [], leaf()
    engine.add(Listener("outer", events))
    engine.add(Listener("inner", events, refusal=KeyError()))
    with pytest.raises(KeyError) as caught:
        (3 * x).backward()
    assert (x.grad, events[-1]) == (None, "after outer: KeyError()")
    assert not [frame for frame in traceback.extract_tb(caught.tb) if frame.filename.startswith(str(ROOT / "src"))]


@pytest.mark.parametrize("interested", [True, False])
def test_a_pass_in_which_nobody_is_interested_has_no_frame_of_ours(interested):
    files, x = [], leaf()
    x.register_hook(lambda _: files.extend(frame.filename for frame in traceback.extract_stack()))
    SharedEngine().add(Listener("only", [], interested))
    (3 * x).backward()
    assert any(name.startswith(str(ROOT / "src")) for name in files) == interested


def test_the_clock_counts_the_programs_own_passes_while_the_proxy_is_in_place():
    engine, listener, x = SharedEngine(), Listener("only", [], interested=False), leaf()
    engine.add(listener)
    checkpoint(torch.exp, x, use_reentrant=True).backward()
    torch.autograd.grad(2 * x, x)
    torch.func.grad(torch.exp)(x)
    torch.compile(torch.exp, backend="aot_eager")(x).backward()
    assert (clock.is_running, clock.backward_passes) == (True, 3)
    engine.remove(listener)
    assert not clock.is_running
