"""The warm-up of autograd's thread, and bind_context."""

import threading

import pytest
import torch
from helpers import INSTALL, LINGER, python

import gpuguard

WARNING = "there was no current CUDA context"
LAYER = """
    import torch
    layer, x = torch.nn.Linear(16, 16).cuda(), torch.randn(16, device="cuda", requires_grad=True)
"""
FIRST_BACKWARDS = [
    "torch.func.jacrev(layer)(x)",
    "y = layer(x[None]); torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)",
]


@pytest.mark.simulator
@pytest.mark.parametrize("backward", FIRST_BACKWARDS)
def test_stock_torch_warns(backward):
    assert WARNING in python(LAYER, backward, LINGER).stderr


@pytest.mark.gpu
@pytest.mark.parametrize("backward", FIRST_BACKWARDS)
def test_with_gpuguard_the_cause_is_gone_and_nothing_is_filtered(backward):
    done = python(
        LAYER,
        "import warnings; filters = list(warnings.filters)",
        INSTALL,
        "assert warnings.filters == filters; warnings.simplefilter('always')",
        backward,
        "assert gpuguard.status().guards['context'].state == 'active'",
        LINGER,
    )
    assert WARNING not in done.stderr


@pytest.mark.gpu
def test_the_warm_up_changes_no_state_and_then_steps_aside():
    engine = torch.autograd.Variable._execution_engine
    x = torch.ones(2, device="cuda", requires_grad=True)
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    gpuguard.install(nan="off")  # The nan guard listens to every backward.
    x.square().sum().backward()
    assert x.grad.tolist() == [2, 2]
    assert all(map(torch.equal, before, (torch.get_rng_state(), torch.cuda.get_rng_state())))
    assert torch.autograd.Variable._execution_engine is engine


@pytest.mark.simulator
def test_a_rank_on_another_gpu_gets_no_context_on_the_first():
    from simulator import controls

    gpuguard.install()
    torch.cuda.set_device(1)
    logits = torch.zeros(2, 3, device="cuda", requires_grad=True)
    torch.nn.functional.cross_entropy(logits, torch.tensor([0, 1], device="cuda")).backward()
    assert controls.contexts() == [1]
    assert gpuguard.status().guards["kernel"].reason.endswith("cuda:1")


@pytest.mark.gpu
def test_a_child_forked_after_install_can_run_backward():
    python(
        INSTALL,
        """
        import os, torch
        if os.fork() == 0:
            torch.ones(1, device="cuda", requires_grad=True).sum().backward()
            os._exit(0)
        assert os.wait()[1] == 0
        """,
    )


@pytest.mark.simulator
@pytest.mark.parametrize("device", [1, "cuda:1", torch.device("cuda", 1)], ids=repr)
def test_bind_context_binds_this_thread_alone(device):
    from simulator import controls

    seen = []

    def work():
        seen.append(controls.current_context())
        gpuguard.bind_context(device)
        seen.append(controls.current_context())

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert (seen, controls.current_context(), controls.contexts()) == ([None, 1], None, [1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("device", "kind", "words"),
    [("cpu", ValueError, "cuda:0"), (99, ValueError, "no CUDA device 99"), (0.5, TypeError, "float")],
)
def test_bind_context_refuses_what_is_no_gpu(device, kind, words):
    with pytest.raises(kind, match=words):
        gpuguard.bind_context(device)


def test_bind_context_says_when_there_is_no_gpu():
    with pytest.raises(RuntimeError, match="needs a GPU"):
        gpuguard.bind_context(0)
