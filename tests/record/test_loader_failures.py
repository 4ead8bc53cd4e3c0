"""A loader that fails to deliver a batch names the samples that it had been asked for."""

import os
import pickle
import signal
import threading
import time

import pytest
import torch
from helpers import notes, python
from recorded import Computed
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

import gpuguard

WAITED = "gpuguard saw this happen while the loop waited for "


class Unreadable(Dataset):
    def __init__(self, pattern="images/{}.jpg", fail=None):
        self.paths = [pattern.format(index) for index in range(20)]
        self.fail = fail

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if index == 13:
            if self.fail is None:
                raise OSError("image file is truncated")
            self.fail()
        return index


def raised(loader, kind=Exception):
    with pytest.raises(kind) as caught:
        list(loader)
    return caught.value


def shown(loader):
    error = raised(loader)
    return "\n".join([str(error), *notes(error)])


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_getitem_gets_the_index_and_the_file(workers):
    assert "gpuguard" not in shown(DataLoader(Unreadable(), 4))
    gpuguard.install()
    for dataset, size, expected in [
        (Unreadable(), 4, "read dataset[13], dataset.paths[13] is images/13.jpg"),
        (Unreadable(), None, "read dataset[13], dataset.paths[13] is images/13.jpg"),
        (Subset(Unreadable(), range(10, 20)), 4, "read dataset[3], dataset.dataset.paths[13] is images/13.jpg"),
        (Subset(Subset(Unreadable(), range(20)), range(10, 20)), 4, "read these indices together: 0, 1, 2, 3."),
    ]:
        assert shown(DataLoader(dataset, size, num_workers=workers)).count(expected) == 1
    facts = [(found.sample, found.candidates, found.source, found.dataset) for found in gpuguard.findings()]
    assert facts[-2:] == [(3, None, None, "Subset (length 10)"), (None, (0, 1, 2, 3), None, "Subset (length 10)")]
    assert facts[0][0] == 13


@pytest.mark.parametrize("workers", [0, 1])
def test_a_read_error_is_one_finding_in_the_training_process(workers):
    class Parsing(Computed):
        def __getitem__(self, index):
            return float("SECRET") if index in (1, 13) else 0.0

    gpuguard.install()
    loader = DataLoader(Parsing(20, None), batch_size=None, num_workers=workers)
    for _ in range(2):
        iterator = iter(loader)
        errors = [raised(iterator), raised(iterator)]
    found = gpuguard.findings()
    assert [(one.kind, one.outcome, one.sample) for one in found] == [("error", "raised", 1), ("error", "raised", 13)]
    assert found[0].dataset == "Parsing (length 20)" and "ValueError" in found[0].message
    assert [len(notes(error)) for error in errors] == [1, 1] and all(notes(errors[0]))
    assert "SECRET" not in repr(found) and b"gpuguard._" not in pickle.dumps(errors[0])


def test_a_note_shows_no_password():
    gpuguard.install()
    text = shown(DataLoader(Unreadable("https://me:SECRET@host/{}.jpg?sig=SECRET"), 4))
    assert "https://host/13.jpg" in text and "SECRET" not in text + repr(gpuguard.findings())


def test_the_limit_of_skip_bad_gets_no_note():
    gpuguard.install()
    dataset = gpuguard.skip_bad([(0, index % 10) for index in range(999)], 7, training=True)
    assert not notes(raised(DataLoader(dataset, 8), RuntimeError))
    assert "error" not in {finding.kind for finding in gpuguard.findings()}


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_the_collate_function_blames_no_sample(workers):
    gpuguard.install()
    for dataset in (Computed(4, int), Subset(Subset(Computed(4, int), range(4)), range(4))):
        loader = DataLoader(dataset, 4, collate_fn=lambda _: 1 / 0, num_workers=workers)
        assert "gpuguard saw" not in shown(loader)
    assert not gpuguard.findings()


def die():
    time.sleep(0.2)  # The worker's earlier batches reach the queue.
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("where", ["waiting", "training", "thread"])
def test_a_worker_that_dies(where, monkeypatch):
    """torch's handler of SIGCHLD raises wherever the main thread is. In another thread, the wait notices the death."""
    errors = []

    def train():
        iterator = iter(DataLoader(Unreadable(fail=die), 2, num_workers=2, collate_fn=list))
        try:
            for batch in iterator:
                if where == "training" and batch == [8, 9]:
                    time.sleep(60)
        except RuntimeError as error:
            errors.append(error)

    gpuguard.install()
    if where == "thread":
        monkeypatch.setattr(DataLoader, "__init__", with_timeout(DataLoader.__init__))
        previous = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        (thread := threading.Thread(target=train)).start()
        thread.join()
        signal.signal(signal.SIGCHLD, previous)
    else:
        train()
    (finding,) = gpuguard.findings()
    assert (finding.kind, finding.sample, finding.candidates) == ("error", None, (12, 13, 16, 17))
    (note,) = notes(errors[0]) + (notes(errors[0].__cause__) if errors[0].__cause__ else [])
    assert "12, 13, 16, 17" in note and "images/13.jpg" in note and notes(errors[0])


def reset_connection(pid):
    os.kill(pid, signal.SIGKILL)
    raise ConnectionResetError


class LostOnTheWay:
    """Receiving it fails as receiving a tensor does, if its worker has just died."""

    def __reduce__(self):
        return reset_connection, (os.getpid(),)


def test_a_worker_that_dies_while_its_batch_is_being_received():
    gpuguard.install()
    dataset = Computed(4, lambda index: LostOnTheWay() if index == 3 else index)
    error = raised(DataLoader(dataset, 2, num_workers=1, collate_fn=list), RuntimeError)
    assert [finding.candidates for finding in gpuguard.findings()] == [(2, 3)]
    assert "2, 3" in notes(error)[0]


def with_timeout(init):
    """torch looks for a dead worker only when its wait runs out, which is otherwise after five seconds."""
    return lambda *args, **kwargs: init(*args, **kwargs, timeout=2)


def test_a_loader_that_times_out():
    gpuguard.install()
    release = torch.multiprocessing.Event()
    iterator = iter(DataLoader(Unreadable(fail=release.wait), 4, num_workers=2, timeout=2))
    error = raised(iterator, RuntimeError)
    release.set()
    (finding,) = gpuguard.findings()
    assert (finding.kind, finding.sample, finding.candidates) == ("error", None, (12, 13, 14, 15))
    assert notes(error)[0].startswith(f"{WAITED}these indices of the dataset: 12, 13, 14, 15")
    assert [batch.tolist()[0] for batch in iterator] == [12, 16]


@pytest.mark.parametrize(("workers", "seconds"), [(0, 1.1), (1, 1.5), (0, 0)])
def test_ctrl_c_after_a_long_wait(workers, seconds, request):
    main = os.getpid()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))

    def hang():
        time.sleep(seconds)
        os.kill(main, signal.SIGINT)

    gpuguard.install()
    error = raised(DataLoader(Unreadable(fail=hang), num_workers=workers), KeyboardInterrupt)
    assert notes(error) == ([f"{WAITED}dataset[13], dataset.paths[13] is images/13.jpg"] if seconds else [])
    assert not gpuguard.findings()


def test_a_stream_has_no_samples_to_name():
    class Stream(IterableDataset):
        def __iter__(self):
            yield die()

    gpuguard.install()
    assert not notes(raised(DataLoader(Stream(), num_workers=1), RuntimeError))


@pytest.mark.slow
def test_a_spawned_worker_loads_no_diagnosis_until_a_read_fails(tmp_path):
    (tmp_path / "job.py").write_text("""
import sys, torch

class Files(torch.utils.data.Dataset):
    paths = ["0.jpg", "1.jpg"]
    def __len__(self): return 2
    def __getitem__(self, index):
        assert index == 0, "truncated"
        return any(name.startswith("gpuguard._diagnose") for name in sys.modules)

if __name__ == "__main__":
    import gpuguard; gpuguard.install()
    batches = iter(torch.utils.data.DataLoader(Files(), num_workers=1, multiprocessing_context="spawn"))
    assert not next(batches)
    try:
        next(batches)
    except AssertionError as error:
        assert "dataset[1], dataset.paths[1] is 1.jpg" in str(error)
    print([finding.sample for finding in gpuguard.findings()])
""")
    assert python(f"import runpy; runpy.run_path({str(tmp_path / 'job.py')!r}, run_name='__main__')").stdout == "[1]\n"


def test_a_worker_that_dies_in_an_audit():
    gpuguard.install()
    with pytest.raises(RuntimeError, match="worker"):
        gpuguard.audit(Unreadable(fail=die), num_workers=1)
    (finding,) = gpuguard.findings()
    assert 13 in finding.candidates and finding.dataset is None
