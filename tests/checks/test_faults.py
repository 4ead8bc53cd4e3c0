"""A bug of gpuguard's own warns once, shows in status(), lets torch's operator run, and hides no finding."""

import contextlib
import pkgutil
import signal
import traceback
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import BUG, ROOT, caught_warnings, notes

import gpuguard
from gpuguard import OutOfRangeError
from gpuguard._checks import rules

pytestmark = [pytest.mark.gpu, pytest.mark.faults]

# With these broken, a bad value cannot be found.
ON_THE_WAY_IN = [
    "_checks.rules:Rule.ranges",
    "_checks.locator:Locator.find_site",
    "_checks.checker:Checker.launcher",
]
# With these, plain torch finds it.
KERNEL = ["_kernel.loader:KernelGuard.load", "_kernel.layout:describe", "_kernel.launcher:Launcher.run"]
# These run only once it has been found.
MESSAGE = "_findings.out_of_range:OutOfRangeFinding.message"
ON_THE_WAY_OUT = [
    "_checks.reference:on_host",
    "_checks.reference:examine",
    "_torch.frames:short_name",
    "_diagnose.hints:hint_for",
    MESSAGE,
]


@contextlib.contextmanager
def broken(name):
    """Afterwards there must have been one warning, and a failed guard."""
    module, _, path = name.partition(":")
    owner, _, attribute = path.rpartition(".")
    holder = pkgutil.resolve_name(f"gpuguard.{module}:{owner}")
    with mock.patch.object(holder, attribute, side_effect=KeyError("planted")), caught_warnings() as texts:
        yield
    failed = [guard.reason for guard in gpuguard.status().guards.values() if guard.state == "failed"]
    assert len(failed) == len(texts) > 0, name
    assert all("planted" in text and BUG in text for text in texts)


def step(target):
    logits = torch.arange(6.0, device="cuda").view(2, 3).requires_grad_()
    loss = F.cross_entropy(logits, torch.tensor([0, target], device="cuda"))
    loss.backward()
    return loss.item(), logits.grad.tolist()


MORE = {
    "strict": [],
    "record": ["_checks.async_findings:AsyncFindings.start_polling"],
    "deferred": [
        "_checks.deferred.deferred_launch:DeferredLaunch.launch_and_copy",
        "_checks.deferred.pending:PendingChecks.add",
        "_checks.deferred.pending:StreamQueue.record_event",
    ],
}


@pytest.mark.parametrize(
    ("mode", "name"),
    [(mode, name) for mode, more in MORE.items() for name in [*ON_THE_WAY_IN, KERNEL[-1], *more]],
)
def test_a_correct_step_is_unchanged(mode, name):
    expected = step(1)
    gpuguard.install(mode=mode)
    with broken(name):
        assert step(1) == step(1) == expected


@pytest.mark.parametrize("mode", ["strict", "deferred"])
@pytest.mark.parametrize("name", KERNEL + ON_THE_WAY_OUT)
def test_a_bad_value_is_still_raised(mode, name):
    gpuguard.install(mode=mode)
    with broken(name), pytest.raises(OutOfRangeError, match="77") as caught:
        step(77)
    assert (caught.value.value, caught.value.position) == (77, (1,))
    step(1)


@pytest.mark.parametrize(
    "name", ["_checks.deferred.pending:StreamQueue.record_event", "_checks.deferred.pending:StreamQueue.wait"]
)
def test_a_broken_sync_still_raises(name):
    gpuguard.install(mode="deferred")
    with broken(name), pytest.raises(OutOfRangeError, match="target 77"):
        step(77)


def test_a_recorded_value_is_still_a_note():
    with broken(MESSAGE), pytest.raises(RuntimeError) as caught, gpuguard.guard(mode="record"):
        step(77)
    assert "got 77 at [1]" in notes(caught.value)[0]


@pytest.mark.parametrize("name", ["_checks.rules:Rule.ranges", "_checks.reference:is_clean"])
def test_on_the_cpu_torchs_own_error_is_left(name):
    gpuguard.install()
    with broken(name), pytest.raises(IndexError, match="Target 77 is out of bounds"):
        F.cross_entropy(torch.zeros(1, 2), torch.tensor([77]))


@pytest.mark.parametrize("kind", [TimeoutError, RuntimeError, KeyboardInterrupt])
def test_an_error_from_the_programs_signal_handler_arrives(kind):
    def on_signal(*_):
        raise kind("from the handler")

    def read(*_):
        signal.raise_signal(signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, on_signal)
    gpuguard.install()
    with mock.patch.object(rules, "RangeCheck", read), pytest.raises(kind, match="from the handler"):
        step(1)
    with pytest.raises(OutOfRangeError):
        step(77)
    assert gpuguard.status().guards["checks"].state == "active"


@pytest.mark.parametrize("settings", [{}, {"kernel": "torch"}, {"mode": "record"}, {"mode": "deferred"}], ids=str)
def test_an_earlier_assert_that_surfaces_in_a_check_does_not_end_in_our_frames(settings):
    gpuguard.install(**settings, watch=())
    step(1)
    logits, target = torch.zeros(1, 2, device="cuda", requires_grad=True), torch.tensor([1], device="cuda")
    with pytest.raises(RuntimeError, match="device-side assert") as caught:
        logits[target + 5]
        F.cross_entropy(logits, target).backward()
        torch.cuda.synchronize()
    files = [frame.filename for frame in traceback.extract_tb(caught.tb)]
    assert not [name for name in files if name.startswith(str(ROOT / "src"))]
    assert "failed" not in {guard.state for guard in gpuguard.status().guards.values()}


def test_a_fault_shows_in_status_when_groups_are_only_watched():
    gpuguard.install(checks=(), watch="all")
    with broken(MESSAGE), pytest.raises(OutOfRangeError):
        step(77)


def test_a_fault_shows_in_status_without_install():
    with broken(MESSAGE), pytest.raises(OutOfRangeError):
        gpuguard.check_targets(torch.tensor([7]), 3)
