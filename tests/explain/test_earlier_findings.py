"""Logs in which gpuguard reported a NaN or tolerated a label, and the job then ended in some other way."""

import pytest
from helpers import flat, python, sanitizes
from released_reports import ROWS, TOLERATED
from sample_logs import ASSERT, CUBLAS, OOM, STEPS, THREAD, caught, prefixed, uncaught

from gpuguard import _cli, explain

NAN = """the loss is NaN at step 1,204. It began in log, which got 0.
  module   head.classifier
  where    train.py:41 in focal_loss
  sample   dataset[137], clips/0137.wav
  hint     A probability has underflowed to 0. Use log_softmax on the logits."""
PRINTED_NAN = f"gpuguard: {NAN}"
BCE = THREAD.replace("t >= 0 && t < n_classes", "input_val >= zero && input_val <= one")
METRIC = "RuntimeError: shape '[10, 10]' is invalid for input of size 389"


def explained(*parts):
    return explain("\n".join(parts))


@pytest.mark.parametrize(
    "log",
    [
        f"{STEPS}\n{PRINTED_NAN}\n{STEPS}\nTraining finished.",
        f"{PRINTED_NAN}\n{STEPS}\n{PRINTED_NAN.replace('1,204', '1,205')}",
        prefixed("[rank2]: ", PRINTED_NAN),
        uncaught(f"gpuguard.NonFiniteError: {NAN}"),
        f"{caught(OOM)}\n{STEPS}\n{PRINTED_NAN}",
    ],
)
def test_the_first_nan_report_is_repeated(log):
    explanation = explain(log)
    assert (explanation.name, explanation.fatal) == ("NaN or infinity", False)
    assert str(explanation).endswith(f"\n\n{NAN}")


def test_the_line_that_follows_one_step_later_joins_the_report():
    headline = "the gradient is infinite at step 7. It began in the gradient of sqrt."
    where = "  where    train.py:9 in main"
    follow_up = f"gpuguard: here is the line of the sqrt above, as a later forward pass ran it.\n{where}"
    explanation = explained(f"gpuguard: {headline}", "gpuguard will print the line.", STEPS, follow_up)
    assert explanation.cause.endswith(f"\n\n{headline}\n{where}")


@pytest.mark.parametrize(
    ("ending", "name"),
    [
        (f"{BCE}\n{uncaught(ASSERT)}", "device-side assert"),
        (uncaught(ASSERT), "device-side assert"),
        (
            uncaught("gpuguard.OutOfRangeError: binary_cross_entropy got input nan, which is no probability"),
            "bad value",
        ),
    ],
)
def test_a_nan_explains_the_assert_that_follows_it(ending, name):
    explanation = explained(PRINTED_NAN, STEPS, ending)
    assert (explanation.name, explanation.fatal) == (name, name == "device-side assert")
    assert "See also line 1. gpuguard found a NaN" in explanation.cause
    assert NAN in explanation.cause
    assert "where the value began" in explanation.advice
    assert "install(" not in explanation.advice


@pytest.mark.parametrize("ending", [f"{THREAD}\n{uncaught(ASSERT)}", uncaught(OOM)])
def test_a_nan_is_only_listed_beside_a_failure_that_it_cannot_cause(ending):
    explanation = explained(PRINTED_NAN, STEPS, ending)
    assert explanation.name == explain(ending).name
    assert "look also at line 1 (NaN or infinity)" in explanation.cause
    assert NAN not in explanation.cause


def test_an_unknown_crash_after_a_nan_is_listed():
    assert (
        "line 11 (ValueError: Input contains NaN.)"
        in explained(PRINTED_NAN, uncaught("ValueError: Input contains NaN.")).cause
    )


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([TOLERATED, uncaught(METRIC)], f"The job ended at line 14, with {METRIC}"),
        ([TOLERATED, STEPS, uncaught(METRIC), STEPS], f"The job ended at line 17, with {METRIC}"),
        ([uncaught(METRIC), TOLERATED], f"The job ended at line 6, with {METRIC}"),
        ([TOLERATED, caught(METRIC)], f"The job ended at line 12, with {METRIC}"),
        ([TOLERATED, uncaught(ASSERT)], "See also line 1. gpuguard tolerated a bad label"),
        ([TOLERATED, uncaught(CUBLAS)], "See also line 1. gpuguard tolerated a bad label"),
    ],
)
def test_a_crash_near_a_tolerated_label_is_connected_with_it(parts, words):
    explanation = explained(*parts)
    assert words in explanation.cause
    assert explanation.cause.endswith(ROWS)
    assert "skip_bad" in explanation.advice
    assert "goes on" not in flat(explanation)
    assert "went on" not in flat(explanation)


def test_a_job_that_crashed_is_never_said_to_have_gone_on_after_a_tolerated_label(tmp_path, capfd):
    def complaint(*parts):
        (tmp_path / "job.log").write_text("\n".join(parts))
        assert _cli.main(["explain", str(tmp_path / "job.log")]) == 1
        return capfd.readouterr().err

    assert "It went on after line 1 (bad value)" in complaint(TOLERATED, caught(METRIC), STEPS)
    for crash in (uncaught("KeyError: 10"), "Segmentation fault", uncaught("ChildFailedError: ")):
        assert "Look at line 1 (bad value)" in complaint(TOLERATED, STEPS, crash)
        assert "went on" not in complaint(TOLERATED, STEPS, crash)


@sanitizes
def test_the_log_of_a_real_job_whose_metric_gets_the_tolerated_label():
    program = """
        import gpuguard, torch

        gpuguard.install(tolerate=10)
        logits = torch.zeros(2, 10, requires_grad=True)
        labels = torch.tensor([1, 38])
        torch.nn.functional.cross_entropy(logits, labels).backward()
        confusion = torch.bincount(labels * 10 + logits.argmax(1), minlength=100).reshape(10, 10)
    """
    explanation = explain(python(program, status=1).stderr)
    assert "RuntimeError: shape '[10, 10]' is invalid" in explanation.cause
    assert "cross_entropy got target 38" in explanation.cause
    assert "goes on" not in flat(explanation)
