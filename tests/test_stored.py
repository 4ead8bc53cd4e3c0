"""What 0.3.0 pickled opens whole. The files in stored/ are its own bytes, and are never written again."""

import pickle

from helpers import ROOT

import gpuguard


def stored(name):
    return pickle.loads((ROOT / "tests" / "stored" / f"{name}_0.3.0.pickle").read_bytes())


def test_a_non_finite_error():
    error = stored("non_finite_error")
    assert isinstance(error, gpuguard.NonFiniteError)
    assert str(error).startswith("the loss is NaN at step 1. It began in log, which got 0.\n")
    assert error.hint.startswith("If that is a probability which has underflowed")
    assert (error.op, error.module, error.sample, error.source) == ("log", None, 3, "rows/3.npy")
    assert (error.caller, error.filename, error.lineno) == (("train.py", 15), "train.py", 15)


def test_an_audit():
    report = stored("audit")
    assert isinstance(report, gpuguard.Audit) and report.counts == {0: 4, 1: 5, 2: 5, 38: 1}
    samples = [*report.bad, *report.non_finite]
    assert [(bad.sample, bad.source, bad.value, bad.position, bad.count, bad.error) for bad in samples] == [
        (9, "rows/9.npy", 38, (), 1, None),
        (12, "rows/12.npy", None, None, None, "OSError: truncated"),
        (10, "rows/10.npy", None, (1,), 1, "NaN in sample['x'] at [1]"),
    ]
    assert report.good == [index for index in range(16) if index not in (9, 12)]
    assert str(report).startswith("2 of 16 samples are bad\n")
    assert all(bad.source in str(report) for bad in samples)


def test_a_status():
    status = stored("status")
    assert isinstance(status, gpuguard.Status) and (len(status.guards), len(status.caches)) == (12, 15)
    assert (status.guards["nan"].state, status.caches["triton"].path) == ("active", "/tmp/user/.triton/cache")
    assert list(status.groups.values()) == ["checked", "checked", "watched", "watched", "off"]
    assert "gather      watched  gather, scatter, scatter_add, scatter_reduce" in str(status).splitlines()
