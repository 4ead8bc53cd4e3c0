"""A job with several ranks, in deferred mode.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py [--fsdp] [--bad-rank 1] [--tolerate 3]

It uses NCCL if there is a GPU for each rank, and else gloo on the CPU.
"""

import argparse
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F

import gpuguard

parser = argparse.ArgumentParser()
parser.add_argument("--fsdp", action="store_true", help="shard the model with FSDP2 (torch 2.6 or later)")
parser.add_argument("--bad-rank", type=int, help="give this rank a bad label")
parser.add_argument("--tolerate", type=int, default=0, help="how many bad batches each rank may ignore")
parser.add_argument("--label", type=int, default=10, help="the bad label")
options = parser.parse_args()

gpuguard.install(mode="deferred", tolerate=options.tolerate)

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(50, 16), torch.nn.Linear(16, 10)).to(device)
if options.fsdp:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.init_device_mesh(device.type, (dist.get_world_size(),)))
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

torch.manual_seed(dist.get_rank())
for step in range(10):
    ids = torch.randint(50, (32,))
    labels = ids % 10
    if step == 5 and dist.get_rank() == options.bad_rank:
        labels[7] = options.label
    # Do not catch the error: the other ranks would wait for this one. torchrun ends them when it exits.
    loss = F.cross_entropy(model(ids.to(device)), labels.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if dist.get_rank() == 0:
        sys.stdout.write(f"step {step}: loss {loss.item()}\n")  # in one piece, so that the ranks' lines do not mix

weights = [weight.full_tensor() if options.fsdp else weight for weight in model.parameters()]
total = sum(weight.sum().item() for weight in weights)
sys.stdout.write(f"rank {dist.get_rank()} ends with weights that sum to {total}\n")
# Keep the handle. Otherwise a thread of gloo's frees the last collectives, and aborts if Python is exiting by then.
finished = dist.barrier(async_op=True)
finished.wait()
dist.destroy_process_group()
