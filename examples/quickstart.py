"""Train a small classifier on data with one bad label, on the GPU if there is one."""

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import gpuguard

gpuguard.install()

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
features = torch.randn(2048, 16)
labels = features[:, :5].argmax(1)
labels[1310] = 44  # This is a typing mistake, since there are 5 classes.
dataset = TensorDataset(features, labels)

model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 5)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
print(f"Training on {device}.")

for step, (x, y) in enumerate(DataLoader(dataset, batch_size=64)):
    try:
        loss = F.cross_entropy(model(x.to(device)), y.to(device))
    except gpuguard.OutOfRangeError as error:
        print(f"\nstep {step}: {error}\n\nSkipping the batch that holds sample {error.sample}.")
        continue
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

accuracy = (model(features.to(device)).argmax(1).cpu() == labels).float().mean()
print(f"Finished with accuracy {accuracy:.0%}.")
