"""The log reader, on what gpuguard really prints."""

import io
import json
import re
import traceback

import numpy as np
import pytest
import torch
from helpers import INSTALL, cli, flat, needs, python, sanitizes
from sample_logs import ASSERT, CUBLAS, ILLEGAL, OOM, STEPS, THREAD, caught, prefixed, uncaught

import gpuguard
from gpuguard import explain
from gpuguard._explain import log_files
from gpuguard._findings import outcomes
from gpuguard._findings.journal import journal
from gpuguard._nan.node_hook import has_node_hooks

needs_lines = pytest.mark.skipif(not has_node_hooks(), reason="needs torch.autograd.graph.node_creation_hook")

NAN_JOB = """
import torch
weight = torch.ones(3, requires_grad=True)
for step in range(6):
    loss = (weight * (step != 3)).log().sum()  # line 7
    loss.backward()
"""


def names(log):
    return [failure.entry.name for failure in log_files.read_text(iter([log]))]


def real_report():
    with pytest.raises(gpuguard.OutOfRangeError) as raised:
        gpuguard.check_targets(np.array([0, 38]), 3)
    return str(raised.value)


def rows_of_a_real_report():
    headline, *lines = real_report().split("\n")
    return "\n".join([headline, *(line for line in lines if line.startswith("  "))])


def in_a_group(report):
    try:
        raise ExceptionGroup("workers", [gpuguard.OutOfRangeError(report)])
    except ExceptionGroup:
        return traceback.format_exc()


def two_ranks(raised):
    ranks = prefixed("[rank0]: ", raised), prefixed("[rank1]: ", raised.replace("38", "44"))
    return "\n".join(map("\n".join, zip(*(text.split("\n") for text in ranks), strict=True)))


def forms_of(report):
    raised = f"gpuguard.OutOfRangeError: {report}"
    return {
        "Python": uncaught(raised),
        "Jupyter": f"OutOfRangeError  Traceback (most recent call last)\nCell In[3]\n\nOutOfRangeError: {report}",
        "colour": f"\x1b[31mOutOfRangeError\x1b[39m: {report}",
        "CRLF": raised.replace("\n", "\r\n"),
        "pytest": prefixed("E       ", raised),
        "a group": in_a_group(report),
        "two ranks": two_ranks(raised),
        "times": "\n".join(f"2025-01-01T10:00:{n:02}Z {line}" for n, line in enumerate(raised.split("\n"))),
        "a logger": prefixed("3: ", f"ERROR:root:step failed: {raised}"),
        "a progress bar": f" 5%|#|\r 6%|#|{raised}",
        "a worker": uncaught(f"gpuguard.OutOfRangeError: Caught OutOfRangeError in worker.\nOriginal {caught(raised)}"),
        "repr": repr(gpuguard.OutOfRangeError(report)),
        "JSON": json.dumps({"level": "error", "message": raised, "rank": 0}),
        "a note": f"gpuguard: {report}",
    }  # fmt: skip


def check_read_whole(report):
    for form, text in forms_of(report).items():
        explanation = explain(f"{STEPS}\n{text}\nSaving the logs.\n  tokenizer saved\n")
        assert str(explanation).endswith(f"\n\n{report}"), form
        assert explanation.fatal == ("Restart needed" in report), form
        assert explanation.name == ("device-side assert" if explanation.fatal else "bad value"), form


def test_a_report_is_repeated_whole_in_each_form_and_with_every_closing_sentence():
    check_read_whole(real_report())
    texts = [text for name, text in vars(outcomes).items() if name.isupper() and not name.startswith("_")]
    sentences = [text for text in texts if isinstance(text, str) and text.endswith(".")]
    assert len(sentences) >= 8
    for sentence in sentences:
        check_read_whole(f"{rows_of_a_real_report()}\n{sentence}")


@needs("rich")
def test_a_report_that_a_terminal_has_wrapped():
    from rich.console import Console
    from rich.traceback import Traceback

    report = f"{rows_of_a_real_report()}\n{outcomes.AFTER_BACKWARD}"
    try:
        raise gpuguard.OutOfRangeError(report)
    except RuntimeError:
        Console(file=(log := io.StringIO()), width=80).print(Traceback())
    assert flat(explain(f"{log.getvalue()}Saving the logs.")).endswith(flat(report))


def test_a_recorded_value_is_shown_with_the_fault_that_followed():
    rows = rows_of_a_real_report()
    late, fatal = (f"gpuguard: {rows}\n{closing}" for closing in (outcomes.RECORDED, outcomes.RECORDED_AND_FATAL))
    for parts, name in [
        ([late, THREAD, uncaught(ASSERT)], "device-side assert"),
        ([late, THREAD, uncaught(ASSERT), fatal], "device-side assert"),
        ([late, uncaught(CUBLAS), fatal], "device-side assert"),
        ([late, uncaught(ILLEGAL), fatal], "illegal memory access"),
    ]:
        explanation = explain("\n".join(parts))
        assert (explanation.name, explanation.fatal, rows in explanation.cause) == (name, True, True)


def test_a_report_directly_below_one_of_the_same_shape_is_read_too():
    rows = rows_of_a_real_report()
    late, fatal = (f"gpuguard: {rows}\n{closing}" for closing in (outcomes.RECORDED, outcomes.RECORDED_AND_FATAL))
    assert names(f"{late}\n{fatal}") == ["device-side assert", "bad value"]


def test_the_command_shows_a_report_and_a_note_once_each():
    rows = rows_of_a_real_report()
    late, fatal = (f"gpuguard: {rows}\n{closing}" for closing in (outcomes.RECORDED, outcomes.RECORDED_AND_FATAL))
    assert cli("explain", input="\n".join([late, uncaught(ASSERT), fatal])).stdout.count("  allowed  ") == 1
    gpuguard.install()
    with pytest.raises(OSError, match="truncated") as raised:
        list(torch.utils.data.DataLoader(Images(OSError("image file is truncated"))))
    assert cli("explain", input="".join(traceback.format_exception(raised.value))).stdout.count("imgs/13.jpg") == 1


@needs_lines
@pytest.mark.parametrize(
    "log_format", [None, "%(levelname)s:%(name)s:%(message)s", "%(asctime)s %(name)s: %(message)s"]
)
def test_a_nan_and_its_line_are_read_however_logging_prints_them(log_format):
    set_up = f"import logging; logging.basicConfig(format={log_format!r})" if log_format else "pass"
    log = python(INSTALL.strip(), set_up, NAN_JOB).stderr
    assert names(log) == ["NaN or infinity", "line of a NaN"]
    assert "<string>:7" in explain(log).cause
    assert "summary" in log
    assert "summary" not in explain(log).cause
    crashed = explain(f"{log}{uncaught(OOM)}")
    assert (crashed.name, "<string>:7" in crashed.cause) == ("GPU memory exhausted", True)


@needs_lines
def test_where_later_passes_differ_each_line_is_repeated():
    job = """
        import torch
        weight = torch.ones(3, requires_grad=True)
        for step in range(12):
            if step % 2:
                loss = (weight * (step != 3)).log().sum()
            else:
                loss = (weight * (step != 3)).log().sum()
            loss.backward()
    """
    log = python(INSTALL, job).stderr
    lines = set(re.findall(r"<string>:\d+", log))
    assert len(lines) == 2
    assert set(re.findall(r"<string>:\d+", explain(log).cause)) == lines


def test_a_raised_nan():
    gpuguard.install(nan="raise")
    with pytest.raises(gpuguard.NonFiniteError) as raised:
        torch.zeros(2, requires_grad=True).log().sum().backward()
    explanation = explain("".join(traceback.format_exception(raised.value)))
    assert (explanation.name, str(raised.value).split("\n")[0] in explanation.cause) == ("NaN or infinity", True)


class Images(torch.utils.data.Dataset):
    def __init__(self, error):
        self.error = error
        self.paths = [f"imgs/{index}.jpg" for index in range(20)]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if index == 13:
            raise self.error
        return torch.zeros(2), 0


class BadArchive(Exception):
    """Its name does not end in Error."""


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("error", [OSError("image file is truncated"), BadArchive("no header")])
def test_the_note_with_the_file_that_could_not_be_read_is_repeated(error, workers):
    gpuguard.install()
    with pytest.raises(type(error)) as raised:
        list(torch.utils.data.DataLoader(Images(error), batch_size=2, num_workers=workers))
    assert "imgs/13.jpg" in explain("".join(traceback.format_exception(raised.value))).cause


def test_an_error_that_a_skip_or_the_summary_quotes_is_no_failure(capfd):
    dataset = gpuguard.skip_bad(Images(OSError("PytorchStreamReader failed reading zip archive")), training=True)
    list(torch.utils.data.DataLoader(dataset, batch_size=2))
    journal.finish()
    log = capfd.readouterr().err
    assert log.count("PytorchStreamReader") >= 2
    (failure,) = log_files.read_text(iter([log]))
    assert (failure.entry.name, failure.also_at) == ("skipped sample", [])


@sanitizes
def test_a_job_whose_metric_gets_the_tolerated_label():
    program = """
        import gpuguard, torch

        gpuguard.install(tolerate=10)
        logits = torch.zeros(2, 10, requires_grad=True)
        labels = torch.tensor([1, 38])
        torch.nn.functional.cross_entropy(logits, labels).backward()
        confusion = torch.bincount(labels * 10 + logits.argmax(1), minlength=100).reshape(10, 10)
    """
    first, note, tolerated = log_files.read_text(iter([python(program, status=1).stderr]))
    assert first.quotation.startswith("RuntimeError: shape '[10, 10]' is invalid")
    assert "38" in note.report
    assert (tolerated.entry.name, "got target 38" in tolerated.report) == ("tolerated label", True)


def test_an_explanation_that_was_logged_and_printed_adds_no_failure():
    set_up = "import logging; logging.basicConfig()"
    log = python(INSTALL, set_up, f"raise RuntimeError({ILLEGAL!r})", status=1).stderr
    assert log.count("gpuguard: illegal memory access") == 2
    (failure,) = log_files.read_text(iter([log]))
    assert (failure.entry.name, failure.also_at) == ("illegal memory access", [])
