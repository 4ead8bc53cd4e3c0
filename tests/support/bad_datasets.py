"""Small datasets with bad samples, for the tests of `skip_bad`. Spawned workers can import them."""

from torch.utils.data import Dataset, IterableDataset, Subset, get_worker_info

import gpuguard

NAN = float("nan")


class Files(Dataset):
    """A sample is (its index, its label). `odd` gives some samples another label, or an exception to raise."""

    def __init__(self, size, odd=()):
        self.paths = [f"data/{index}.png" for index in range(size)]
        self.odd = dict(odd)
        self.classes = ["cat", "dog", "bird"]
        self.transform = None

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        label = self.odd.get(index, index % 3)
        if isinstance(label, BaseException):
            raise label
        return index, label

    def split(self):
        return Subset(self, range(5)), Subset(self, range(5, len(self)))

    def collate(self, samples):
        return samples


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        yield from self.samples


def read_all(dataset):
    return [dataset[index] for index in range(len(dataset))]


class ShardedStream(Stream):
    def __iter__(self):
        worker = get_worker_info()
        yield from self.samples if worker is None else self.samples[worker.id :: worker.num_workers]


def skipped():
    return [finding for finding in gpuguard.findings() if finding.outcome == "skipped"]
