"""What the tests of the nan guard share."""

import os
import re

import pytest
import torch
from helpers import flat, is_at_least
from nan_faults import BAD_STEP, assert_same_bits, train

import gpuguard
from gpuguard._explain.markers import SUMMARY
from gpuguard._torch.private.autograd import SHOWS_UNPACK_HOOKS

HAS_LINES = hasattr(torch.autograd.graph, "node_creation_hook")
needs_lines = pytest.mark.skipif(not HAS_LINES, reason="needs torch.autograd.graph.node_creation_hook")
needs_unpack_hooks = pytest.mark.skipif(not SHOWS_UNPACK_HOOKS, reason="this torch hides which tensors are packed")


def findings(stderr):
    """Return the printed findings, without the messages that add their lines, and without the summary at exit."""
    stderr = stderr.partition(SUMMARY)[0]
    return [text for text in re.split(r"^gpuguard: ", stderr, flags=re.MULTILINE)[1:] if text.startswith("the ")]


def rows(text):
    return dict(re.findall(r"^  (\w+) +(.*)", str(text), re.MULTILINE))


def error_of(action):
    with pytest.raises(gpuguard.NonFiniteError) as caught:
        action()
    return caught.value


def assert_op(error, op):
    """torch 2.4 hides the graph's shapes, so some operations cannot be cleared. The origin is then only a guess."""
    if not is_at_least("torch", "2.5") and error.op is None and op is not None:
        assert f"It probably began in {op}" in str(error)
    else:
        assert error.op == op, error


def is_only_a_candidate_on_old_torch(fault, finding):
    """Without the graph's shapes, a transpose hides which row is which sample."""
    return not is_at_least("torch", "2.5") and finding.sample is None and fault.sample in (finding.candidates or ())


def check_raised(fault, device="cpu"):
    gpuguard.install(nan="raise")
    error = error_of(lambda: train(fault, device))
    assert fault.says in flat(error), error
    assert_op(error, fault.op)
    if not is_only_a_candidate_on_old_torch(fault, gpuguard.findings()[-1]):
        assert error.sample == (fault.sample if fault.sample_is_fact else None), error
        assert fault.sample is None or f"dataset[{fault.sample}]" in rows(error)["sample"], error
    if fault.module is not None and (HAS_LINES or error.module):
        assert error.module == fault.module, error
    if HAS_LINES and fault.line:
        assert (error.filename, error.lineno) == fault.line
    if HAS_LINES and fault.file:
        assert error.filename.endswith(fault.file)
    if fault.in_gradient and not fault.scale:
        assert f"the gradient is NaN at step {BAD_STEP}." in str(error)


def check_printed(fault, capfd, device="cpu"):
    """The job prints one right finding, and ends with the same bits as without gpuguard."""
    gpuguard.uninstall()
    earlier = len(gpuguard.findings())
    stock = train(fault, device)
    assert not findings(capfd.readouterr().err)
    gpuguard.install()
    assert_same_bits(train(fault, device), stock)
    stderr = capfd.readouterr().err
    if fault.stays_hidden:
        assert not findings(stderr)
        return
    (finding,) = findings(stderr)
    (in_journal,) = gpuguard.findings()[earlier:]
    assert finding.startswith(in_journal.message)
    assert in_journal.op in (fault.op, None) and in_journal.module in (fault.module or in_journal.module, None)
    assert in_journal.lineno in (fault.line[1] if fault.line else in_journal.lineno, None)
    assert fault.says in flat(finding), finding
    assert fault.op is None or re.search(rf" {re.escape(fault.op)}\b", finding.splitlines()[0])
    if fault.module is not None and (HAS_LINES or in_journal.module):
        assert fault.module in re.split(r"[ \[\]]", rows(stderr)["module"]), stderr
    if fault.sample is not None and not fault.in_gradient and not is_only_a_candidate_on_old_torch(fault, in_journal):
        assert rows(finding)["sample"] == f"{'' if fault.sample_is_fact else 'perhaps '}dataset[{fault.sample}]"
    if HAS_LINES and fault.line:
        assert f"{os.path.basename(fault.line[0])}:{fault.line[1]} in " in rows(stderr)["where"]
    if HAS_LINES and fault.file:
        assert fault.file in rows(stderr)["where"]
