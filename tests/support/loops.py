"""A small training loop, and the checks that a bad sample is named under any loop."""

import re

import pytest
import torch
import torch.nn.functional as F
from helpers import CAN_SANITIZE, notes
from torch.utils.data import Dataset

import gpuguard


class Labelled(Dataset):
    def __init__(self, *bad, size=200):
        self.files = [f"rows/{index}.npy" for index in range(size)]
        self.labels = torch.randint(5, (size,), generator=torch.Generator().manual_seed(0))
        self.labels[list(bad)] = 38

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return torch.ones(3), self.labels[index]


def train(loader, device):
    model = torch.nn.Linear(3, 5, device=device)
    for inputs, labels in loader:
        F.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()


def failure(function, *arguments):
    torch.manual_seed(0)
    with pytest.raises(gpuguard.OutOfRangeError) as caught:
        function(*arguments)
    return caught.value


def named(function, *arguments):
    error = failure(function, *arguments)
    assert f"  sample   dataset[{error.sample}]" in str(error)
    return error.sample, error.source


def samples_in(texts):
    return re.findall(r"^  sample   (.*)", "\n".join(texts), re.MULTILINE)


def assert_named_in_every_mode(expected, device, function, *arguments):
    """On a GPU, this ends with the loss of the context."""
    for mode in ("strict", "deferred")[: 1 + (device == "cuda")]:
        gpuguard.install(mode=mode)
        assert samples_in([str(failure(function, *arguments))]) == [expected], mode
    if CAN_SANITIZE:  # A tolerated sample is one finding, so it is tried in the last mode only.
        gpuguard.install(mode=mode, tolerate=2)
        earlier = len(gpuguard.findings())
        function(*arguments)
        assert samples_in(finding.message for finding in gpuguard.findings()[earlier:]) == [expected], mode
    if device == "cuda":
        with pytest.raises(RuntimeError, match="device-side assert") as caught, gpuguard.guard(mode="record"):
            function(*arguments)
            torch.cuda.synchronize()
        assert samples_in(notes(caught.value)) == [expected]
