"""Other libraries' fused losses: the real packages, with their kernels run by Triton's interpreter."""

import importlib
import os
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import caught_warnings, needs
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuguard
from gpuguard import OutOfRangeError

pytestmark = [pytest.mark.slow, needs("liger_kernel", "cut_cross_entropy", "triton")]

CLASSES = 16


def liger():
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy


def cut():
    import triton.language as tl
    from triton.language.extra import libdevice

    libdevice.log1p = lambda x: tl.log(1 + x)  # the interpreter has no libdevice
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy


def load(library):
    if not os.environ.get("TRITON_INTERPRET"):  # Triton reads it at import, and Dynamo has imported Triton
        for name in [name for name in sys.modules if re.match(r"triton($|\.(?!_C))", name)]:
            del sys.modules[name]
    os.environ["TRITON_INTERPRET"] = "1"
    return library()


def batch(targets, device="cpu"):
    """The weight lies in a larger tensor, so that a read past its end is safe here."""
    random = torch.Generator().manual_seed(0)
    targets = torch.tensor(targets)
    hidden, weight = torch.randn(*targets.shape, 32, generator=random), torch.randn(64, 32, generator=random)
    return hidden.half().to(device).requires_grad_(), weight.half().to(device)[:CLASSES], targets.to(device)


def error_of(loss, *args, **kwargs):
    with pytest.raises(OutOfRangeError) as caught:
        loss(*args, **kwargs)
    return caught.value


BOTH = pytest.mark.parametrize("library", [liger, cut])


@BOTH
def test_a_bad_target_raises_where_it_gave_a_loss_and_good_ones_are_unchanged(library):
    loss = load(library)  # a name that was imported before install()
    good, bad = batch([3, -100, 15, 0]), batch([21, 2, 3, 4])
    stock = loss(*good)
    assert torch.isclose(stock.float(), F.cross_entropy(good[0].float() @ good[1].float().T, good[2]), rtol=0.01)
    assert loss(*bad).isfinite()

    gpuguard.install()
    assert torch.equal(loss(*good), stock)
    error = error_of(loss, *bad)
    assert "cross_entropy got target 21, but the input has 16 classes" in str(error)
    assert (error.position, error.caller[0]) == ((0,), __file__)
    assert error_of(loss, *good, ignore_index=15).value == -100

    @settings(max_examples=15)
    @given(st.lists(st.sampled_from([-100, -1, 0, 15, 16]), max_size=3))
    def refuses_what_torch_refuses(targets):
        hidden, weight, targets = batch([1, *targets])
        try:
            F.cross_entropy(hidden @ weight.T, targets)
        except OutOfRangeError as refusal:
            assert error_of(loss, hidden, weight, targets).position == refusal.position
        else:
            assert loss(hidden, weight, targets).isfinite()

    refuses_what_torch_refuses()
    gpuguard.install(checks="embeddings")
    assert loss(*bad).isfinite()


def test_they_are_patched_when_imported_and_restored_when_the_guard_stops():
    gpuguard.install()
    assert not {"liger_kernel", "cut_cross_entropy"} & sys.modules.keys()
    load(liger), load(cut)
    from cut_cross_entropy import LinearCrossEntropy
    from liger_kernel.ops import LigerFusedLinearCrossEntropyFunction as Function
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    hidden, weight, targets = batch([1, 16])
    assert error_of(LigerFusedLinearCrossEntropyLoss(), weight, hidden, targets).value == 16
    assert error_of(Function.apply, hidden, weight, targets).value == 16
    # With shift, the first target of each row goes unused.
    assert LinearCrossEntropy(shift=True)(*batch([[99, 1, 2], [99, 3, 4]])).isfinite()
    assert error_of(LinearCrossEntropy(shift=True), *batch([[99, 1, 2], [99, 3, 16]])).position == (1, 2)

    module = sys.modules["cut_cross_entropy.linear_cross_entropy"]
    originals = Function.forward.__wrapped__, sys.modules["cut_cross_entropy.cce"].cce_linear_cross_entropy
    gpuguard.uninstall()
    assert (Function.forward, module.cce_linear_cross_entropy) == originals
    with gpuguard.guard():
        assert error_of(Function.apply, hidden, weight, targets).value == 16


@pytest.mark.gpu
def test_on_a_gpu_every_mode_waits_and_nothing_is_tolerated():
    losses = load(liger), load(cut)
    for chosen in ({}, {"mode": "record"}, {"mode": "deferred"}, {"kernel": "torch"}, {"tolerate": 5}):
        gpuguard.install(**chosen)
        for loss in losses:
            text = str(error_of(loss, *batch([1, 16], "cuda")))
            assert "CUDA is still usable" in text
            assert ("not tolerated, because tolerate needs an eager" in text) == ("tolerate" in chosen)


def test_torch_compile_gives_the_same_graphs_and_results():
    losses = load(liger), load(cut)

    def compiled(loss):
        graphs = []
        torch.compiler.reset()
        step = torch.compile(lambda *args: 2 * loss(*args), backend=lambda graph, _: graphs.append(graph) or graph)
        return step, step(*batch([3, -100, 15, 0])).item(), [len(graph.graph.nodes) for graph in graphs]

    # Dynamo cannot follow the interpreter, as it follows a real launch.
    interpreter = importlib.import_module("triton.runtime.interpreter")
    interpreter.GridExecutor.__call__ = torch.compiler.disable(interpreter.GridExecutor.__call__)
    for loss in losses:
        gpuguard.uninstall()
        _, *stock = compiled(loss)
        gpuguard.install()
        step, *guarded = compiled(loss)
        assert guarded == stock
        assert error_of(step, *batch([3, 16, 15, 0])).value == 16


def test_a_version_that_is_laid_out_otherwise_gets_a_warning_and_the_other_checks_go_on():
    load(cut)
    del sys.modules["cut_cross_entropy.linear_cross_entropy"].cce_linear_cross_entropy
    with caught_warnings() as texts:
        gpuguard.install()
    assert texts == ["gpuguard cannot check this version of cut_cross_entropy. Call check_targets() before it."]
    assert "cut_cross_entropy" in gpuguard.status().guards["checks"].reason
    assert error_of(F.cross_entropy, torch.zeros(1, 2), torch.tensor([2])).value == 2
