"""PyTorch's own samples, with gpuguard off and on: forward, backward, in place and with out=.

Results, gradients, mutated inputs and RNG state must match bit for bit.
"""

import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves

import gpuguard

pytestmark = pytest.mark.slow

FUNCTIONAL = """binary_cross_entropy cross_entropy ctc_loss embedding embedding_bag max_unpool1d max_unpool2d
    max_unpool3d multi_margin_loss multilabel_margin_loss nll_loss one_hot""".split()
OTHERS = """__getitem__ bernoulli gather index_add index_copy index_fill index_put index_reduce index_select
    masked_scatter multinomial put repeat_interleave scatter scatter_add scatter_reduce take take_along_dim""".split()
DTYPES = {
    "cpu": (torch.float32, torch.bfloat16, torch.complex64, torch.int64, torch.bool),
    "cuda": (torch.float32, torch.int64),  # the interpreter is slow, and index checks do not depend on these
}
RETRIES = 20
SETTINGS = {
    "cpu": [{"checks": "all", "tolerate": 1}],
    "cuda": [{}, {"checks": "all"}, {"checks": "all", "mode": "deferred"}],
}


def outcomes_of(op, device, dtypes):
    kind = torch.device(device).type
    forms = [with_backward, inference]
    forms += [in_place] * bool(op.inplace_variant) + [with_out] * bool(op.supports_out)
    outcomes = {}
    for dtype in (d for d in dtypes if op.supports_dtype(d, kind)):
        for form in forms:
            grad = form is with_backward and dtype in op.supported_backward_dtypes(kind)
            grad = grad and (dtype.is_floating_point or dtype.is_complex)
            torch.manual_seed(0)
            samples = list(op.sample_inputs(device, dtype, requires_grad=grad))
            for number, sample in enumerate(samples):
                label = f"{op.name}/{op.variant_test_name} {form.__name__} {dtype} #{number}"
                outcomes[label] = outcome_of(form, op, sample, kind)
    return outcomes


def outcome_of(form, op, sample, kind):
    rng = torch if kind == "cpu" else getattr(torch, kind)
    start = rng.get_rng_state()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results = form(op, sample)
    except Exception as error:  # some samples suit only one form; they must fail alike
        return f"{type(error).__name__}: {error}"
    else:
        seen = tensors_in(results, sample.input, sample.args, sample.kwargs, rng.get_rng_state())
        return [bits(tensor) for tensor in seen]
    finally:
        rng.set_rng_state(start)  # so that one mismatch does not spread to later samples


def with_backward(op, sample):
    result = op(sample.input, *sample.args, **sample.kwargs)
    outputs = [t for t in tensors_in(result) if t.requires_grad]
    inputs = [t for t in tensors_in(sample.input, sample.args, sample.kwargs) if t.requires_grad]
    if not outputs:
        return result
    # Small whole numbers add up to the same in any order.
    seeds = [(4 * torch.randn_like(t.real if t.is_complex() else t)).round().to(t.dtype) for t in outputs]
    return result, torch.autograd.grad(outputs, inputs, seeds, allow_unused=True)


def inference(op, sample):
    with torch.inference_mode():
        return op(sample.input, *sample.args, **sample.kwargs)


def in_place(op, sample):
    return op.inplace_variant(sample.input.clone(), *sample.args, **sample.kwargs)


def with_out(op, sample):
    out = torch.zeros_like(op(sample.input, *sample.args, **sample.kwargs))
    return op(sample.input, *sample.args, **sample.kwargs, out=out), out


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def bits(tensor):
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg().cpu()
    flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.reshape(-1))
    strides = tensor.stride() if tensor.layout == torch.strided else tensor.layout
    return tensor.dtype, tensor.shape, strides, flat.view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("names", [[f"nn.functional.{name}" for name in FUNCTIONAL], OTHERS], ids=["nn", "torch"])
def test_every_sample_is_bit_identical(device, names, monkeypatch):
    from torch.testing._internal.common_methods_invocations import op_db  # it changes global state

    # For every operator, torch would search the whole stack for a test case of its own.
    monkeypatch.setattr("torch.testing._internal.common_utils.extract_test_fn", lambda: None, raising=False)
    torch.set_num_threads(1)  # duplicate indices race on several threads
    if device == "cuda":  # and on a real GPU
        torch.use_deterministic_algorithms(True, warn_only=True)
    ops = [op for op in op_db if op.name in names]
    assert {op.name for op in ops} == set(names)
    samples, mismatches = 0, []
    for op in ops:
        expected = outcomes_of(op, device, DTYPES[device])
        samples += sum(isinstance(outcome, list) for outcome in expected.values())
        for settings in SETTINGS[device]:
            gpuguard.install(**settings)
            torch.optim.SGD([torch.zeros(1, requires_grad=True)])  # With that, a bare install() watches x[index].
            actual = outcomes_of(op, device, DTYPES[device])
            gpuguard.uninstall()
            differing = [label for label in expected if actual[label] != expected[label]]
            # Some CUDA kernels add in any order, so stock torch must agree with itself before it is believed.
            for _ in range(RETRIES if device == "cuda" else 0):
                if differing:
                    again = outcomes_of(op, device, DTYPES[device])
                    differing = [label for label in differing if again[label] == expected[label]]
            mismatches += [f"{settings} {label}: {str(actual[label])[:200]}" for label in differing]
    print(samples, "samples")
    assert samples > 500
    assert mismatches == []
