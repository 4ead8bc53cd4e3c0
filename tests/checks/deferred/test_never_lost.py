"""A value that gpuguard has replaced is reported however the program goes on or ends, and a fork does no harm."""

import contextlib
import multiprocessing
import os
import resource
import signal
import time
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import gpuguard
from gpuguard import OutOfRangeError
from gpuguard._checks.deferred import pending

pytestmark = pytest.mark.gpu
FORK = multiprocessing.get_context("fork")


def T(values):
    return torch.tensor(values, device="cuda")


def serve(model, requests):
    """Return the requests that raised."""
    refused = []
    for request in requests:
        try:
            model(T([request])).tolist()
        except OutOfRangeError as error:
            assert error.value == request
            refused.append(request)
    return refused


@pytest.mark.parametrize("prepare", [nn.Module.eval, lambda model: model.requires_grad_(False)], ids=["eval", "frozen"])
def test_a_model_that_is_not_being_trained_is_checked_at_once(prepare):
    gpuguard.install(mode="deferred")
    assert serve(prepare(nn.Embedding(9, 2).cuda()), [99, 1, 98]) == [99, 98]


def test_a_server_that_looks_like_training_is_found_out_and_no_clean_request_raises(capfd):
    gpuguard.install(mode="deferred")
    assert serve(nn.Embedding(9, 2).cuda(), [1, *range(50, 70), 2]) == list(range(51, 70))
    assert capfd.readouterr().err.count("embedding got id 50") == 1


def test_serving_after_training_is_checked_at_once_from_the_second_request():
    def call(ids):
        return model(ids)

    gpuguard.install(mode="deferred")
    model = nn.Embedding(9, 2).cuda()
    for _ in range(3):
        call(T([1])).sum().backward()
    model.eval()
    assert serve(call, [1, 99, 2]) == [99]


@pytest.mark.simulator
@pytest.mark.parametrize(("training", "unknown_steps"), [(True, 0), (False, 1)])
def test_a_frozen_table_in_a_model_that_is_trained_adds_no_sync(training, unknown_steps):
    from simulator import controls

    model = nn.Sequential(nn.Embedding(9, 2).requires_grad_(False), nn.Linear(2, 1)).cuda().train(training)
    ids, syncs = T([1]), []
    gpuguard.install(mode="deferred")
    gpuguard.check_targets(ids, 9)  # This loads the kernel.
    for _ in range(4):
        with controls.count() as counted:
            loss = model(ids).sum()
        loss.backward()
        syncs.append(counted.waits)
    assert syncs == [1] * unknown_steps + [0] * (4 - unknown_steps)


def replace_a_value():
    return nn.Embedding(9, 2).cuda()(T([99]))


def kill(number):
    torch.cuda.synchronize()
    time.sleep(0.5)
    os.kill(os.getpid(), number)


ENDINGS = {
    "return": lambda: None,
    "os._exit": lambda: os._exit(0),
    "SIGTERM": lambda: kill(signal.SIGTERM),
    "SIGKILL": lambda: kill(signal.SIGKILL),
    "a while later": lambda: (torch.cuda.synchronize(), time.sleep(0.2)),
}


@pytest.mark.parametrize("end", ENDINGS.values(), ids=ENDINGS)
def test_a_forked_process_reports_once_however_it_ends(end, capfd):
    gpuguard.install(mode="deferred")
    worker = FORK.Process(target=lambda: (replace_a_value(), end()))
    worker.start()
    worker.join()
    assert capfd.readouterr().err.count("gpuguard: embedding got id 99") == 1
    assert worker.exitcode <= 0


def test_a_pools_worker_raises():
    gpuguard.install(mode="deferred")
    with FORK.Pool(1) as pool, pytest.raises(OutOfRangeError, match="got id 99"):
        pool.apply(replace_a_value)


def test_uninstall_puts_os_exit_back():
    original = os._exit
    gpuguard.install(mode="deferred")
    assert os._exit is not original
    gpuguard.uninstall()
    assert os._exit is original


@pytest.mark.parametrize("mode", ["strict", "deferred"])
@pytest.mark.parametrize("which", [{}, {"category": UserWarning}, {"message": "gpuguard"}], ids=str)
def test_a_tolerated_value_is_printed_when_warnings_are_ignored(mode, which, capfd):
    gpuguard.install(mode=mode, tolerate=1)
    warnings.filterwarnings("ignore", **which)
    F.cross_entropy(torch.zeros(2, 3, device="cuda", requires_grad=True), T([0, 7])).backward()
    assert "tolerated bad targets (1 of 1): cross_entropy got target 7" in capfd.readouterr().err


@contextlib.contextmanager
def free_descriptors(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    held = []
    with contextlib.suppress(OSError):
        while True:
            held.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(count):
        os.close(held.pop())
    try:
        yield
    finally:
        for descriptor in held:
            os.close(descriptor)


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize("mode", ["deferred", "record"])
def test_a_finding_arrives_with_few_file_descriptors(mode, count, capfd):
    logits = torch.zeros(2, 3, device="cuda", requires_grad=True)
    gpuguard.install(mode=mode, samples=False)
    F.cross_entropy(logits, T([0, 1])).backward()
    with free_descriptors(count), pytest.raises(RuntimeError) as caught:
        try:
            F.cross_entropy(logits, T([0, 7])).backward()
            torch.cuda.synchronize()
        finally:
            time.sleep(0.2)
    assert "got target 7" in str(caught.value) + capfd.readouterr().err


@pytest.mark.simulator
def test_a_closed_context_is_not_read_when_no_descriptor_is_free():
    from simulator import controls

    gpuguard.install(mode="deferred")
    nn.Embedding(9, 2).cuda()(T([1]))
    controls.close_context()
    with free_descriptors(0):
        time.sleep(0.2)
    assert "failed" not in {guard.state for guard in gpuguard.status().guards.values()}


def test_a_worker_that_is_forked_while_a_check_is_pending_frees_nothing():
    class Probe:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return alive() is not None

    gpuguard.install(mode="deferred")
    with torch.cuda.stream(torch.cuda.Stream()):
        target = T([0, 1])
    torch.cuda.synchronize()
    target.record_stream(torch.cuda.current_stream())  # So freeing it records an event, which a child cannot do.
    loss = F.cross_entropy(torch.zeros(2, 3, device="cuda", requires_grad=True), target)
    alive = weakref.ref(target)
    del target
    assert list(DataLoader(Probe(), batch_size=None, num_workers=1)) == [True]
    loss.backward()
    assert alive() is None


def train_with_three_heads(labels):
    """Every head gets the same labels, and the host waits for the GPU before backward, as one that logs does."""
    for target in DataLoader(labels, 16):
        logits, target, loss = torch.zeros(16, 10, device="cuda", requires_grad=True), target.cuda(), 0
        for _ in range(3):
            loss = loss + F.cross_entropy(logits, target)
            torch.cuda.synchronize()
            time.sleep(0.05)
        loss.backward()


def labels_with_a_bad_one(index):
    labels = torch.randint(10, (32,), generator=torch.Generator().manual_seed(0))
    labels[index] = 77
    return labels


@pytest.mark.parametrize("samples", [True, False])
def test_a_sample_that_fails_several_calls_of_a_step_is_one_finding(samples):
    gpuguard.install(mode="deferred", samples=samples)
    with pytest.raises(OutOfRangeError, match="got target 77"):
        train_with_three_heads(labels_with_a_bad_one(20))
    assert [finding.outcome for finding in gpuguard.findings()].count("raised") == 1


def test_a_target_that_is_tolerated_in_the_first_step_is_not_also_reported(monkeypatch):
    monkeypatch.setattr(pending, "_GRACE_SECONDS", 60)  # On a busy machine, the step may outlast the real one.
    gpuguard.install(mode="deferred", tolerate=1)
    train_with_three_heads(labels_with_a_bad_one(3))
    assert [(finding.outcome, finding.sample) for finding in gpuguard.findings()] == [("tolerated", 3)]
