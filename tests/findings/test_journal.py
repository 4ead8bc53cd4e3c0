"""The journal: its list, its channels, its summary, and the streams that it must not harm."""

import dataclasses
import io
import json
import logging
import os
import pickle
import subprocess
import sys

import pytest
from helpers import caught_warnings, needs, python
from hypothesis import given
from hypothesis import strategies as st

import gpuguard
from gpuguard import Finding
from gpuguard._findings import journal as journal_module
from gpuguard._findings.journal import Journal

ADD = """
    import gpuguard, logging, os, sys
    from gpuguard._findings.journal import journal
    def add(outcome="reported", message="the loss is NaN"):
        journal.add(gpuguard.Finding(kind="non_finite", outcome=outcome, message=message))
"""
RICH = """
    import rich.console, rich.logging
    logging.basicConfig(handlers=[rich.logging.RichHandler(console=rich.console.Console(stderr=True, width=200))])
"""


def finding(**fields):
    return Finding(**{"kind": "non_finite", "outcome": "reported", "message": "the loss is NaN", **fields})


@given(value=st.none() | st.integers() | st.floats(), text=st.text(), candidates=st.none() | st.tuples(st.integers()))
def test_a_finding_survives_pickle_and_strict_json(value, text, candidates):
    original = finding(value=value, message=text, source="caf\udce9.png", candidates=candidates)
    from_json = Finding._from_dict(json.loads(json.dumps(original.to_dict(), allow_nan=False)))
    assert repr(from_json) == repr(pickle.loads(pickle.dumps(original))) == repr(original)


def test_a_finding_is_frozen_and_knows_its_rank(monkeypatch):
    assert finding().rank is None
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert finding().rank == 3
    with pytest.raises(dataclasses.FrozenInstanceError):
        finding().sample = 1


def test_a_repeat_is_dropped_and_install_brings_back_only_reports():
    journal = Journal()
    both = [(finding(), "nan"), (finding(outcome="skipped"), "sample")]
    assert [journal.add(each, key=key, series="line") for each, key in both * 2] == [True, True, False, False]
    assert journal.count_in("line") == 2
    journal.start_over()
    assert journal.count_in("line") == 0
    assert [journal.add(each, key=key) for each, key in both] == [True, False]


def test_the_list_keeps_both_ends_and_says_what_it_dropped(monkeypatch):
    monkeypatch.setattr(journal_module, "KEPT_AT_EACH_END", 2)
    journal = Journal()
    for step in range(10):
        journal.add(finding(outcome="raised", step=step))
    with caught_warnings() as texts:
        kept = journal.findings()
    assert ([each.step for each in kept], kept.dropped) == ([0, 1, 8, 9], 6)
    assert len(texts) == 1 and "dropped 6" in texts[0]


@pytest.mark.parametrize(
    "configuration",
    [
        "",
        "logging.basicConfig()",
        "logging.basicConfig(level=logging.CRITICAL)",
        "logging.basicConfig(stream=sys.stdout)",
        "logging.basicConfig(); logging.disable()",
        "logging.basicConfig(); logging.root.handlers[0].setLevel(logging.CRITICAL)",
        "logging.basicConfig(); logging.root.handlers[0].addFilter(lambda record: False)",
        "logging.basicConfig(); logging.getLogger('gpuguard').propagate = False",
        "logging.getLogger('gpuguard').addHandler(logging.NullHandler())",
        "import logging.config; logging.config.dictConfig({'version': 1})",
        pytest.param(RICH, marks=needs("rich")),
    ],
)
def test_a_person_sees_a_finding_once_however_logging_is_configured(configuration):
    before_summary, _, summary = python(ADD, configuration, "add()").stderr.partition("gpuguard's summary")
    assert before_summary.count("gpuguard: the loss is NaN") == 1
    assert summary.splitlines() == [" of this process: 1 reported", "  reported   the loss is NaN"]


def test_the_logger_gets_each_finding_with_its_percent_signs_whole():
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    logging.getLogger("gpuguard").addHandler(handler)
    findings = [finding(message="100%s of %d"), finding(outcome="raised", filename="train.py", lineno=7)]
    for each in findings:
        Journal().add(each)
    logging.getLogger("gpuguard").removeHandler(handler)
    assert [record.finding for record in records] == findings
    assert [record.levelname for record in records] == ["WARNING", "ERROR"]
    assert (records[0].getMessage(), records[1].lineno) == ("gpuguard: 100%s of %d", 7)


def test_a_job_with_no_finding_or_only_a_caught_error_prints_nothing():
    assert python("import gpuguard; gpuguard.install(); assert gpuguard.findings() == []").stderr == ""
    assert python(ADD, "add('raised')").stderr == ""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_summarises_only_its_own_findings_even_at_os_exit():
    program = """
        add(message="the parent's")
        if os.fork() == 0:
            add(message="the child's")
            os._exit(7)
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    stderr = python(ADD, program, status=7).stderr
    assert stderr.count("the parent's") == stderr.count("the child's") == 2


def test_a_wrapped_os_exit_can_still_be_copied_and_pickled():
    python(ADD, "add(); import copy, pickle; pickle.loads(pickle.dumps(copy.deepcopy(os._exit)))(7)", status=7)


def status_with_stderr(stderr, *parts):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    program = "\n".join([ADD.replace("\n    ", "\n"), *parts])
    return subprocess.run([sys.executable, "-c", program], stderr=stderr, env=variables).returncode


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(
    "write",
    [
        "add()",
        "logging.basicConfig(); add()",
        "gpuguard._guard.warn('a guard failed')",
        "class Tee: write, flush = sys.stderr.write, sys.stderr.flush\nsys.stderr = Tee; add()",
    ],
)
def test_a_full_or_broken_stderr_leaves_the_exit_status_alone(write):
    reader, writer = os.pipe()
    os.close(reader)
    with open("/dev/full", "w") as full:
        assert status_with_stderr(full, write) == status_with_stderr(writer, write) == 0
        # A program whose own text was lost keeps the status that Python gives it.
        own = "sys.stderr.write('no newline, so it waits in the buffer')"
        assert status_with_stderr(full, own, write) == status_with_stderr(full, own) == 120
    default_action = "import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL)"
    assert status_with_stderr(writer, default_action, write) == 0
    assert status_with_stderr(writer, default_action, "print(file=sys.stderr)") < 0


def test_a_closed_or_missing_stderr_and_a_failing_handler_raise_nothing(monkeypatch):
    closed = io.StringIO()
    closed.close()
    handler = logging.Handler()  # Its `emit` raises.
    monkeypatch.setattr(logging.getLogger("gpuguard"), "handlers", [handler])
    journal = Journal()
    for stream in (closed, None):
        monkeypatch.setattr(sys, "stderr", stream)
        journal.add(finding())
        gpuguard._guard.warn("a guard failed")
    monkeypatch.undo()
    assert len(journal.findings()) == 2
