"""A whole job whose workers are spawned, as they are on Windows and macOS.

The job is a script, so this file imports no torch, and its tests also run where there is no fork.
"""

import sys

import pytest
from helpers import flat, needs, run, script

pytestmark = [needs("torch", "numpy"), pytest.mark.slow]

MASKS = """
    from pathlib import Path

    import numpy as np
    import torch
    import torch.nn.functional as F
    from torch.utils.data import DataLoader, Dataset

    import gpuguard

    class Masks(Dataset):
        def __init__(self):
            self.paths = sorted(Path("masks").iterdir())

        def __len__(self):
            return len(self.paths)

        def __getitem__(self, index):
            mask = torch.from_numpy(np.load(self.paths[index]))
            top = int(torch.randint(8, ()))
            return torch.rand(3, 8, 16), mask[top : top + 8]

    def collate_backwards(samples):
        return torch.utils.data.default_collate(samples[::-1])

    def train(dataset, **options):
        model = torch.nn.Conv2d(3, 5, 1)
        for images, masks in DataLoader(dataset, 4, num_workers=1, **options):
            F.cross_entropy(model(images), masks).backward()

    if __name__ == "__main__":
        torch.multiprocessing.set_start_method("spawn")
        gpuguard.install()
"""


@pytest.fixture
def masks(tmp_path):
    """Twenty-four masks, of which number 9 has a stray label and number 18 is truncated."""
    import numpy as np

    (tmp_path / "masks").mkdir()
    paths = [tmp_path / "masks" / f"{index:02}.npy" for index in range(24)]
    for index, path in enumerate(paths):
        mask = np.random.default_rng(index).integers(5, size=(16, 16))
        mask[:, 3] = 38 if index == 9 else 0
        np.save(path, mask)
    paths[18].write_bytes(paths[18].read_bytes()[:200])
    return [path.relative_to(tmp_path) for path in paths]


def output_of(folder, *statements, status):
    job = MASKS + "".join(f"        {statement}\n" for statement in statements)
    done = run(sys.executable, script(folder, job), cwd=folder, status=status)
    return flat(done.stdout + done.stderr)


@pytest.mark.parametrize("collate", ["None", "collate_backwards"])
def test_a_cropped_mask_is_named_with_its_file(collate, masks, tmp_path):
    output = output_of(tmp_path, f"train(Masks(), collate_fn={collate})", status=1)
    assert f"sample dataset[9], dataset.paths[9] is {masks[9]}" in output


def test_a_file_that_a_worker_cannot_read_is_named(masks, tmp_path):
    output = output_of(tmp_path, "train(Masks(), sampler=range(12, 24))", status=1)
    assert f"while the DataLoader read dataset[18], dataset.paths[18] is {masks[18]}" in output


def test_an_audit_lists_both_and_skip_bad_reports_each_once(masks, tmp_path):
    output = output_of(
        tmp_path,
        "print('bad:', [bad.sample for bad in gpuguard.audit(Masks(), 5, num_workers=1).bad])",
        "gpuguard.uninstall()",
        "dataset = gpuguard.skip_bad(gpuguard.skip_bad(Masks(), training=True), 5, training=True)",
        "train(dataset), train(dataset, shuffle=True)",
        "print('skipped:', [(finding.sample, finding.value) for finding in gpuguard.findings()])",
        status=0,
    )
    assert "bad: [9, 18]" in output and "skipped: [(9, 38), (18, None)]" in output
    for index in (9, 18):
        line = f"skip_bad replaced dataset[{index}], dataset.paths[{index}] is {masks[index]}"
        assert output.count(f"gpuguard: {line}") == output.count(f"skipped {line}") == 1


def test_spawned_workers_share_one_count(tmp_path):
    output = output_of(
        tmp_path,
        "dataset = gpuguard.skip_bad([(0, 1 + row % 10) for row in range(110)], 10, training=True, limit=1)",
        "list(DataLoader(dataset, 10, num_workers=2))",
        status=1,
    )
    assert "skip_bad found label 10 in 11 samples" in output
