"""Two ranks train over files of which three are bad, and the job ends by listing those from its report.

    torchrun --standalone --nproc-per-node 2 examples/job_report.py FOLDER

It writes its data and its report below FOLDER. It runs on the CPU with gloo, and needs torchvision.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler
from torchvision.datasets import DatasetFolder

import gpuguard


def write_clips(folder):
    random = numpy.random.default_rng(0)
    for label, name in enumerate(["music", "speech"]):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(100):
            numpy.save(folder / name / f"{number:03}.npy", random.normal(label, size=8).astype("float32"))
    (folder / "music" / "017.npy").write_bytes(b"")
    (folder / "speech" / "042.npy").write_bytes(b"<html>503 Service Unavailable</html>")
    numpy.save(folder / "speech" / "080.npy", numpy.full(8, numpy.nan, "float32"))


def train(folder):
    dataset = gpuguard.skip_bad(DatasetFolder(folder, numpy.load, (".npy",)), 2, training=True)
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=10, sampler=sampler, num_workers=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for clips, labels in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(clips), labels).backward()
            optimizer.step()


def bad_files(report):
    command = [sys.executable, "-m", "gpuguard", "report", report, "--json"]
    return sorted(finding["source"] for finding in json.loads(subprocess.check_output(command)))


def main():
    folder = Path(sys.argv[1])
    gpuguard.install(report=folder / "report")
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        write_clips(folder / "clips")
    dist.barrier()

    train(folder / "clips")

    # Each rank knows only what it has met itself. The report has what all of them met.
    sys.stdout.write(f"Rank {dist.get_rank()} skipped {len(gpuguard.findings())} of the samples.\n")
    # Keep the handle. Otherwise a thread of gloo's frees the last collectives, and aborts if Python is exiting by then.
    finished = dist.barrier(async_op=True)
    finished.wait()
    if dist.get_rank() == 0:
        print("The job's bad files:", *bad_files(folder / "report"), sep="\n")
    dist.destroy_process_group()
    return finished


if __name__ == "__main__":
    last_collective = main()
