"""Threads, DataLoader workers and other processes."""

import multiprocessing
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from helpers import INSTALL, python
from torch.utils.data import DataLoader

import gpuguard
from gpuguard import OutOfRangeError
from gpuguard._wiring.guards import kernel_guard, shared_state


def test_scopes_open_and_close_while_eight_threads_train(device):
    done, steps = threading.Event(), [0] * 8
    enough = 150 if device == "cpu" else 20  # the simulator holds the GIL for long

    def train(number):
        table, ids = torch.nn.Embedding(5, 3).to(device), torch.tensor([0, 2], device=device)
        while not done.is_set():
            F.cross_entropy(table(ids)[ids // 2], ids).backward()
            steps[number] += 1
            # Autograd's queue for a GPU serves the threads that are ahead first, and would starve the rest.
            while steps[number] > min(steps) + 2 and not done.is_set():
                done.wait(0.01)

    with ThreadPoolExecutor(8) as pool:
        futures, scopes = [pool.submit(train, number) for number in range(8)], 0
        try:
            while (scopes < enough or min(steps) < 4) and not any(future.done() for future in futures):
                with gpuguard.guard(mode=("strict", "deferred")[scopes % 2]):
                    done.wait(0.001)
                done.wait(0.001)
                scopes += 1
        finally:
            done.set()
    assert [future.exception() for future in futures] == [None] * 8


@pytest.mark.skipif(not hasattr(torch.jit, "fork"), reason="needs TorchScript")
def test_scopes_close_while_torchs_own_threads_work():
    unit = torch.jit.CompilationUnit("""
def work(ids, table):
    for _ in range(20):
        table = torch.embedding(table, ids)
    return table
def start(ids, table):
    return torch.jit._fork(work, ids, table)
""")
    ids, table = torch.tensor([1, 0]), torch.eye(2)
    for _ in range(300):
        with gpuguard.guard():
            future = unit.start(ids, table)
            time.sleep(0)
        assert torch.equal(future.wait(), table)


def test_threads_never_get_each_others_finding(device):
    def work(own):
        logits, values = torch.zeros(1, 10, device=device), set()
        for _ in range(40):
            try:
                F.cross_entropy(logits, torch.tensor([own], device=device))
                values.add(None)
            except OutOfRangeError as error:
                values.add(error.value)
        return values

    with gpuguard.guard(), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [1, 11, 2, 22])) == [{None}, {11}, {None}, {22}]


class Samples:
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.make(torch.tensor([range(4)[index]]))


def lookup(index):
    return F.embedding(index, torch.zeros(2, 1))


def test_the_error_crosses_a_dataloader_worker():
    gpuguard.install()
    with pytest.raises(OutOfRangeError, match="embedding got id 2"):
        list(DataLoader(Samples(lookup), num_workers=1))


def test_the_error_crosses_multiprocessing_with_its_fields_and_bases():
    gpuguard.install()
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(OutOfRangeError) as caught:
        pool.apply(lookup, [torch.tensor([0, 7])])
    assert (caught.value.value, caught.value.position) == (7, (1,))
    assert isinstance(caught.value, IndexError)
    reader = f"import pickle, sys; e = pickle.loads({pickle.dumps(caught.value)}); assert 'torch' not in sys.modules"
    assert python(reader, "print(e.value, isinstance(e, IndexError))").stdout == "7 True\n"


@pytest.mark.parametrize(
    "make",
    [lambda index: torch.zeros(2).gather(0, index), lambda index: gpuguard.check_targets(index, 2)],
    ids=["gather", "check_targets"],
)
def test_it_does_not_silently_end_a_loop_over_a_dataset(make):
    with gpuguard.guard(), pytest.raises(OutOfRangeError):
        list(Samples(make))


@pytest.mark.gpu
def test_on_a_gpu_it_is_never_an_index_error():
    with gpuguard.guard(), pytest.raises(OutOfRangeError):
        list(Samples(lambda index: F.embedding(index.cuda(), torch.zeros(2, 1, device="cuda"))))


@pytest.mark.simulator
@pytest.mark.parametrize("mode", ["strict", "record"])
def test_a_forked_worker_leaves_the_parents_gpu_alone(mode):
    from simulator import controls

    from gpuguard._session import session

    def work(index):
        with controls.count() as counted, gpuguard.guard():
            lookup(index * 0)
            gpuguard.check_targets(index, 4)
        return (
            sum(vars(counted).values())
            + len(session.shared(kernel_guard).launchers)
            + len(session.shared(shared_state).async_findings.polled)
        )

    gpuguard.install(mode=mode)
    F.embedding(torch.tensor([0]).cuda(), torch.zeros(1, 1).cuda())
    assert [batch.item() for batch in DataLoader(Samples(work), num_workers=1)] == [0] * 4


def test_threads_that_are_joined_at_exit_may_still_use_torch():
    done = python(
        """
        import atexit, threading
        stop = threading.Event()
        atexit.register(lambda: (stop.set(), thread.join()))
        """,
        INSTALL,
        """
        import torch
        def work():
            while not stop.is_set():
                torch.nn.functional.embedding(torch.tensor([0]), torch.zeros(1, 1))
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        """,
    )
    assert done.stderr == ""
