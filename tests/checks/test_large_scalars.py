"""Before torch 2.9, an integer of 2**63 or more cannot reach a hook, so the defaults leave such operators alone."""

import pytest
import torch
import torch.nn.functional as F

import gpuguard
from gpuguard import OutOfRangeError
from gpuguard._checks import eager_guards

OPERATORS = ("scatter.value", "scatter_.value", "scatter.value_reduce", "index_fill_.int_Scalar", "index_add")


def hooked():
    dumps = {name: torch._C._dispatch_dump(f"aten::{name}") for name in OPERATORS}
    return [name for name, dump in dumps.items() if "\nBackendSelect:" in dump or "\nAutogradCUDA:" in dump]


@pytest.fixture
def old_torch(monkeypatch):
    monkeypatch.setattr(eager_guards, "PASSES_LARGE_SCALARS", False)


@pytest.mark.parametrize("value", [2**63, 10**19, 2**64 - 1])
def test_a_large_scalar_gives_stock_torchs_result(device, value):
    def results():
        x, index = torch.zeros(2, device=device), torch.tensor([1], device=device)
        written = x.clone().scatter_(0, index, value), x.scatter(0, index, value), x.index_fill(0, index, value)
        return [tensor.tolist() for tensor in (*written, x.index_add(0, index, x[:1] + 1, alpha=value))]

    expected = results()
    gpuguard.install()
    torch.zeros((), device=device, requires_grad=True).backward()
    assert results() == expected


@pytest.mark.gpu
def test_on_an_old_torch_they_are_hooked_only_on_request(old_torch):
    gpuguard.install()
    torch.zeros((), device="cuda", requires_grad=True).backward()
    assert hooked() == []
    gpuguard.install(watch="all")
    assert hooked() == list(OPERATORS)


@pytest.mark.gpu
@pytest.mark.parametrize("infers", [False, True])
def test_on_an_old_torch_one_hot_is_still_checked(old_torch, infers):
    gpuguard.install()
    with torch.inference_mode(infers):
        assert F.one_hot(torch.tensor([1, 0], device="cuda")).tolist() == [[0, 1], [1, 0]]
        for value, num_classes in ((5, 5), (-1, 5), (-1, -1)):
            with pytest.raises(OutOfRangeError, match="still usable") as caught:
                F.one_hot(torch.tensor([[2, value]], device="cuda"), num_classes)
            assert (caught.value.op, caught.value.value, caught.value.position) == ("one_hot", value, (0, 1))
