"""Which failure ended the job, in logs as people have them."""

import bz2
import gzip
import io
import itertools
import json
import lzma
import os
import subprocess
import sys
import traceback
import tracemalloc

import pytest
import released_reports as released
from helpers import cli, flat, needs, python
from hypothesis import given, settings
from hypothesis import strategies as st
from released_reports import ROWS, TOLERATED
from sample_logs import (
    ASSERT,
    CUBLAS,
    ILLEGAL,
    NCCL,
    OOM,
    PACKAGES,
    STEPS,
    THC_719,
    THREAD,
    WARNING,
    caught,
    prefixed,
    uncaught,
)

import gpuguard
from gpuguard import _cli, explain
from gpuguard._explain import log_files, log_scan
from gpuguard._findings import outcomes

REPORT = f"{ROWS}\n{released.CUDA_SURVIVED}"
RAISED = f"gpuguard.OutOfRangeError: {REPORT}"
LATE = f"gpuguard: {ROWS}\n{released.LATE}"
RESTART = f"gpuguard: {ROWS}\n{released.LATE_AND_FATAL}"
SUSPECT = f"gpuguard: {ROWS}\n{released.LATE_AND_SUSPECT}"
SILENT = f"gpuguard: {ROWS}\n{released.LATE_AND_SILENT}"
KEY_ERROR = uncaught("KeyError: 'label'")
LAUNCHER = uncaught("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
SHM = "n1:7:9 [0] include/shm.h:28 NCCL WARN Call to posix_fallocate failed : No space left on device"
NCCL_ERROR = "DistBackendError: NCCL error in: a.cpp, unhandled system error"
SEGMENT = "Error while creating shared memory segment /dev/shm/nccl-a (size 9637888)"
DURING = "\nDuring handling of the above exception, another exception occurred:\n"
DRIVER = "a.py:9: UserWarning: CUDA initialization: The NVIDIA driver on your system is too old (found version 11040)."
NO_CUSPARSE = "OSError: libcusparse.so.11: cannot open shared object file"

#: None of these ends a job.
NOISE = [
    "2025-01-01 10:00:00.1: E external/local_xla/cuda_driver.cc:266] failed call to cuInit: CUDA_ERROR_NO_DEVICE",
    "E0000 00:00:1.1 7 cuda_platform.cc:51] failed call to cuInit: INTERNAL: CUDA_ERROR_UNKNOWN: unknown error",
    "W tensorflow/a.cc:64] Could not load 'libcudart.so.11.0': cannot open shared object file: No such file",
    "image.py:13: UserWarning: Failed to load image Python extension: a.so: undefined symbol: _ZN3c1017Register",
    "SLURM_OOM_KILL_STEP=0",
    '"OOMKilled": false,',
    "n1:7:7 [0] NCCL INFO NET/Plugin : libnccl-net.so: cannot open shared object file: No such file or directory",
    f"{caught(NO_CUSPARSE, f'{PACKAGES}/bitsandbytes/cextension.py').replace('in step', 'in <module>')}\n{STEPS}",
    "CUDA SETUP: libcudart.so.12: cannot open shared object file",
    WARNING,
    DRIVER,
    "WARNING: CUDA out of memory, halving the batch",
    f"{OOM}\n{STEPS}",
    f"{caught(OOM)}\n{STEPS}",
    f"{uncaught(OOM)}\nRetrying with batch size 16",
    f"{caught(RAISED)}\n{STEPS}",
    f"{LATE}\n{STEPS}",
    f"{SILENT}\n{STEPS}",
    TOLERATED,
    f"{caught(OOM)}\nBatch size 512 is too large, trying 256",
    "train.py:1: GuardWarning: gpuguard moved a cache: Permission denied: '/.triton'",
    '    if "CUDA error: device-side assert triggered" in str(error):',
    '+ grep -c "CUDA error: an illegal memory access was encountered" old.log',
    "# fixes RuntimeError: CUDA error: device-side assert triggered",
    '     12     except RuntimeError:  # CUDA error: unspecified launch failure\n---> 13     log("CUDA out of memory")',
    '[rank1]:   File "a.py", line 3, in f\n[rank1]:     check(error, CUDA_ERROR_ILLEGAL_ADDRESS)',
    "If you see CUDA error: device-side assert triggered, check your labels.",
    "slurm_script: line 12: nvcc: command not found",
    f"{'ConnectionError: the hub is down'}\n{STEPS}",
]
ENDINGS = [
    (KEY_ERROR, None),
    (f"{STEPS}\nTraining finished.", None),
    (f"{STEPS}\nslurmstepd: error: *** JOB 7 ON n1 CANCELLED DUE TO TIME LIMIT ***", None),
    (uncaught(OOM), "GPU memory exhausted"),
    (uncaught(CUBLAS), "cuBLAS failure"),
    (uncaught(ILLEGAL), "illegal memory access"),
    (f"{THREAD}\n{uncaught(ASSERT)}", "device-side assert"),
    (uncaught(RAISED), "bad value"),
    (NCCL, "NCCL timeout"),
    ("srun: error: cuda-node-03: task 0: Out Of Memory", "host memory exhausted"),
]


def best(*parts):
    return log_files.read_text(iter(["\n".join(parts)])).failure


def line_number(failure):
    return int(failure.location.removeprefix("line "))


def test_what_the_job_outlived_does_not_win():
    for noise in NOISE:
        for ending, name in ENDINGS:
            match = best(noise, ending)
            if noise == WARNING and "finished" in ending:  # a harmless warning is explained where nothing failed
                name = "kernel cache unavailable"
            assert (match and match.entry.name) == name, f"{noise}\n{ending}"
            assert name in (None, "kernel cache unavailable") or line_number(match) > noise.count("\n") + 1


AFTERMATH = [
    STEPS,  # standard output is flushed at exit
    f"{STEPS}\n{NCCL}\n{LAUNCHER}",
    f"{uncaught('RuntimeError: Connection closed by peer')}\n{STEPS}\n{LAUNCHER}",
    uncaught("torch.distributed.DistBackendError: NCCL error in: a.cpp:1, remote process exited"),
    "wandb: Run summary:\nwandb: epoch 3\nwandb: loss 0.5\nsrun: Terminating job step 7.0\nJob finished at 10:00",
    f"{STEPS}\nException ignored in: <function Loader.__del__>\n{caught('AttributeError: gone')}",
    f"wandb: Network error (ConnectionError), entering retry loop.\n{STEPS}",
    f"{STEPS}\n{uncaught('RuntimeError: Socket Timeout')}",
    f"{STEPS}\n{caught('OSError: [Errno 16] Device or resource busy').replace('in step', 'in _run_finalizers')}",
    "[TRT] [E] Error Code 1: Cuda Driver (context is destroyed)",
    f"{DURING}\n{KEY_ERROR}",
]


def test_an_error_that_was_only_logged_does_not_beat_the_one_that_ended_the_program():
    logged = f"{caught(OOM)}\nLoading the validation set"
    assert best(logged, KEY_ERROR) is None
    assert best(logged, "ImportError: libnccl.so.2: cannot open shared object file").entry.name == "library not found"


def test_a_traceback_from_the_top_level_that_progress_follows(tmp_path):
    program = f"""
import traceback
try:
    raise RuntimeError({OOM!r})
except RuntimeError:
    traceback.print_exc()
print({STEPS!r})
"""
    done = python(program)
    log, doubt = done.stderr + done.stdout, "or the job outlived this error"
    assert doubt in explain(log).cause
    assert explain(f"{log}Training finished.") is None
    for certain in (
        done.stderr,
        log + LAUNCHER,
        f"{log}{LAUNCHER}\nTraining finished.",
        f"{uncaught(ILLEGAL)}\n{STEPS}",
    ):
        assert doubt not in explain(certain).cause
    assert explain(f"{done.stderr}Training finished at 10:00").name == "GPU memory exhausted"  # a batch script's echo


def test_a_missing_nvcc_is_the_cause_of_a_build_that_fails_and_of_nothing_else():
    ninja = caught("subprocess.CalledProcessError: Command '['ninja', '-v']' returned non-zero exit status 1.")
    because = "\nThe above exception was the direct cause of the following exception:\n"
    for line in ("/bin/sh: 1: /usr/local/cuda/bin/nvcc: not found", "/bin/sh: line 1: nvcc: command not found"):
        for error in ("Error building extension 'fused_adam'", "Error compiling objects for extension"):
            log = line, ninja, because, uncaught(f"RuntimeError: {error}"), LAUNCHER
            assert best(*log).entry.name == "CUDA toolkit missing"
    for line in ("job.sh: line 12: nvcc: command not found", "bash: nvcc: command not found"):
        assert best(line).entry.name == "CUDA toolkit missing"
        assert best(line, LAUNCHER) is None


def test_what_follows_from_the_failure_does_not_win():
    for ending, name in ENDINGS[3:8]:
        for aftermath in AFTERMATH:
            match = best(STEPS, ending, aftermath)
            assert match and (match.entry.name, match.location) == (name, best(STEPS, ending).location), aftermath


@pytest.mark.parametrize(
    ("parts", "name", "fatal"),
    [
        ([SHM, uncaught(NCCL_ERROR)], "shared memory too small", 0),
        (["a.c:5:10: fatal error: Python.h: No such file or directory", KEY_ERROR, STEPS], "Python headers missing", 0),
        ([DRIVER, uncaught("RuntimeError: No CUDA GPUs are available")], "driver too old or missing", 0),
        ([caught(OOM), uncaught("RuntimeError: Engine core initialization failed.")], "GPU memory exhausted", 0),
        ([caught(OOM), DURING, KEY_ERROR], "GPU memory exhausted", 0),
        ([uncaught(f"{NCCL_ERROR}\nLast error:\n{SEGMENT}")], "shared memory too small", 0),
        (["ld: cannot find -lcuda: No such file or directory", uncaught(OOM)], "GPU memory exhausted", 0),  # a probe
        ([THREAD, STEPS, uncaught(CUBLAS)], "device-side assert", 1),
        ([uncaught(ASSERT), STEPS, uncaught(OOM)], "GPU memory exhausted", 0),  # the next run of a sweep
        ([DRIVER, STEPS, uncaught("RuntimeError: No CUDA GPUs are available")], "driver too old or missing", 0),
        ([uncaught(ASSERT), STEPS, LATE], "device-side assert", 1),
        ([RESTART, STEPS, THREAD], "device-side assert", 1),
        ([LATE], "bad value", 0),
        ([LATE, THREAD, uncaught(ASSERT), LATE, STEPS], "device-side assert", 1),
        ([LATE, uncaught(CUBLAS)], "bad value", 0),
        ([LATE, uncaught(CUBLAS), RESTART], "device-side assert", 1),
        ([LATE, uncaught(ILLEGAL), SUSPECT], "illegal memory access", 1),
        ([THREAD, uncaught(ASSERT), LATE], "device-side assert", 1),
        ([RESTART, STEPS], "device-side assert", 1),
        ([SILENT], "bad value", 0),
    ],
)
def test_a_cause_beats_its_effect(parts, name, fatal):
    explanation = explain("\n".join(parts))
    assert (explanation.name, explanation.fatal) == (name, fatal)
    assert (ROWS in explanation.cause) == any(ROWS in part for part in parts)


@pytest.mark.parametrize(
    "remark",
    ["Skipping final checkpoint", "Retrying the upload", "Falling back to the last checkpoint", "Ignoring SIGTERM"],
)
def test_what_a_program_prints_on_its_way_out_does_not_hide_its_error(remark):
    for log in ([uncaught(OOM), remark], [uncaught(OOM), remark, LAUNCHER], [uncaught(OOM), remark, STEPS, LAUNCHER]):
        assert best(*log).entry.name == "GPU memory exhausted"


def test_of_two_runs_that_asserted_the_later_is_explained():
    second = THREAD.replace("t >= 0 && t < n_classes", "dstIndex < dstAddDimSize")
    log = "\n".join([THREAD, uncaught(ASSERT), STEPS, second, STEPS, uncaught(ASSERT)])
    assert "Here an index is out of range" in explain(log).cause


def test_an_ambiguous_log_lists_the_other_candidates_with_their_lines():
    two_runs = explain("\n".join([uncaught(ASSERT), STEPS, uncaught(OOM)]))
    assert two_runs.name == "GPU memory exhausted"
    assert "look also at line 6 (device-side assert)." in two_runs.cause
    assert "look also at line 15 (cuBLAS failure)." in explain(f"{uncaught(OOM)}\n{STEPS}\n{uncaught(CUBLAS)}").cause
    assert "ambiguous" not in explain(f"{uncaught(OOM)}\n{STEPS}\n{uncaught(NCCL_ERROR)}").cause
    two_ranks = explain("\n".join([uncaught(OOM), KEY_ERROR, LAUNCHER]))
    assert two_ranks.name == "GPU memory exhausted"
    assert "look also at line 12 (KeyError: 'label')." in two_ranks.cause
    for ending, _ in ENDINGS[3:8]:
        for aftermath in AFTERMATH:
            assert "ambiguous" not in explain(f"{ending}\n{aftermath}").cause, aftermath


def test_an_uncaught_error_is_either_chosen_or_listed_whatever_surrounds_it():
    others = [*NOISE, *AFTERMATH, *(ending for ending, _ in ENDINGS), "Skipping final checkpoint", "Retrying"]
    surroundings = st.lists(st.sampled_from(others), max_size=4)
    error = uncaught("RuntimeError: CUDA error: invalid device ordinal")

    @settings(max_examples=200, derandomize=True, deadline=None, database=None)
    @given(surroundings, surroundings)
    def check(before, after):
        number = "\n".join([*before, error]).count("\n") + 1
        selection = log_files.read_text(iter(["\n".join([*before, error, *after])]))
        chosen = selection.failure and selection.failure.location == f"line {number}"
        assert chosen or f"line {number} (no such device)" in [other.summary for other in selection.others]

    check()


def test_an_uncaught_error_is_listed_though_it_was_raised_while_another_was_handled():
    log = "\n".join([uncaught(OOM), DURING, uncaught("RuntimeError: CUDA error: invalid device ordinal")])
    assert "look also at line 15 (no such device)." in explain(log).cause


def test_a_known_error_is_listed_however_many_unknown_ones_precede_it():
    crashes = [f"{uncaught(f'KeyError: {number}')}\n{STEPS}" for number in range(120)]
    assert "(GPU memory exhausted)" in explain("\n".join([*crashes, uncaught(OOM), uncaught(ILLEGAL)])).cause


def test_an_error_that_was_survived_does_not_displace_an_uncaught_one():
    assert best(uncaught(ILLEGAL), STEPS, caught(OOM), STEPS).entry.name == "illegal memory access"
    assert best(NCCL, uncaught(CUBLAS)).entry.name == "cuBLAS failure"
    assert best(uncaught(OOM), STEPS, ENDINGS[-1][0]).entry.name == "host memory exhausted"


def test_the_answer_does_not_depend_on_where_a_block_ends(monkeypatch):
    log = "\n".join([caught(OOM).replace("of ", "of\n"), STEPS, uncaught(CUBLAS), STEPS, uncaught(RAISED), STEPS])
    whole = log_files.read_text(iter([log]))
    monkeypatch.setattr(log_scan, "_BLOCK_CHARACTERS", 0)
    monkeypatch.setattr(log_scan, "_CHARACTERS_AHEAD", len(RAISED) + 20)
    padded = log + "\n" * 1000
    in_lines = log_files.read_text(iter(padded.splitlines(keepends=True)))
    assert (in_lines.failure.location, in_lines.failure.report) == (whole.failure.location, REPORT)
    assert (in_lines.others, in_lines.in_doubt) == (whole.others, True)
    assert len(whole.others) == 2


def test_an_error_far_into_a_very_long_line_is_found():
    for length in (7990, 20_000):
        assert best(STEPS, f"{'token ' * (length // 6)}{OOM}").location == "line 4"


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


def test_a_released_report_is_repeated_whole_in_each_form():
    for report in (ROWS, *(f"{ROWS}\n{closing}" for closing in released.CLOSINGS)):
        check_read_whole(report)


def test_every_closing_sentence_that_the_checks_can_write_is_read():
    texts = [text for name, text in vars(outcomes).items() if name.isupper() and not name.startswith("_")]
    sentences = [text for text in texts if isinstance(text, str) and text.endswith(".")]
    assert len(sentences) >= 8
    for sentence in sentences:
        check_read_whole(f"{ROWS}\n{sentence}")


@needs("rich")
def test_a_report_that_a_terminal_has_wrapped():
    from rich.console import Console
    from rich.traceback import Traceback

    report = f"{ROWS}\n{released.AFTER_BACKWARD}"
    try:
        raise gpuguard.OutOfRangeError(report)
    except RuntimeError:
        Console(file=(log := io.StringIO()), width=80).print(Traceback())
    assert flat(explain(f"{log.getvalue()}Saving the logs.")).endswith(flat(report))


def test_a_real_report_is_read_back():
    with pytest.raises(gpuguard.OutOfRangeError) as raised:
        gpuguard.check_targets(pytest.importorskip("numpy").array([0, 255]), 3)
    assert str(explain("".join(traceback.format_exception(raised.value)))).endswith(f"\n\n{raised.value}")


def test_the_answer_does_not_depend_on_noise_or_on_where_the_chunks_end(monkeypatch):
    monkeypatch.setattr(log_scan, "_BLOCK_CHARACTERS", 20_000)
    noise = st.text("abc \r\n\t\x1b[;0m%|\u2588\u4e0a", max_size=50)

    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(ENDINGS[3:]), noise, st.integers(0, 9000), st.integers(50, 5000))
    def check(ending, before, padding, size):
        before += "\n" + "padding\r\n" * (padding // 6) + "\x1b[1mx\x1b[0m" * padding + "\n"
        text = f"{before}{ending[0]}\n{before}"
        failure = log_files.read_text(text[at : at + size] for at in range(0, len(text), size)).failure
        alone = best(ending[0])
        assert (failure.entry, failure.report) == (alone.entry, alone.report)
        assert failure.evidence.line == alone.evidence.line
        assert line_number(failure) == line_number(alone) + before.count("\n")

    check()


@pytest.fixture
def command(tmp_path, capfd):
    def run(data):
        (log := tmp_path / "job.log").write_bytes(data)
        return _cli.main(["explain", str(log)]), *capfd.readouterr()

    return run


LOG = f"{WARNING}\nepoch 1 \u4e0a\u010a\n{NCCL}\n{CUBLAS}\n{THC_719}\n{ASSERT}\n"
FORMS = {
    "plain": LOG.encode(),
    "crlf": LOG.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": LOG.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": LOG.encode("utf-16-be"),
    "utf-16 appended": LOG[:200].encode() + LOG[200:].encode("utf-16-le"),
    "truncated in place": bytes(100) + LOG.encode(),
    "ranks": LOG.replace("\n", "\n[rank3]: ").encode(),
    "colour": LOG.replace("launch", "\x1b[1;31mlaunch\x1b[0m").encode(),
    "progress bar": LOG.replace("THCudaCheck", " 5%|#|\r 6%|#|\rTHCudaCheck").encode(),
    "undecodable": LOG.encode().replace(b"FAIL ", b"FAIL \xff\xc3 \x07\x1b]0;title\x07 \xc2\x9b "),
    "wrapped": LOG.replace("launch ", "launch\n    ").encode(),
    "gz": gzip.compress(LOG.encode("utf-16")),
    "bz2": bz2.compress(LOG.encode()),
    "xz": lzma.compress(LOG.encode()),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_log_gets_the_same_answer(form, command):
    status, text, _ = command(FORMS[form])
    assert status == 0
    assert text.replace("[rank3]: ", "").startswith("line 5: THCudaCheck FAIL")
    assert "gpuguard: launch failure" in text
    assert text.replace("\n", "").isprintable()
    assert explain(FORMS[form]).name == "launch failure"


@needs("IPython")
def test_a_notebooks_outputs_are_read_and_its_inputs_are_not(command):
    from IPython.core.ultratb import AutoFormattedTB

    def cell(count, source, *outputs):
        return {"cell_type": "code", "execution_count": count, "source": [source], "outputs": outputs}

    def failing(error):
        try:
            raise error
        except Exception:
            return {
                "output_type": "error",
                "traceback": AutoFormattedTB("Context").structured_traceback(*sys.exc_info()),
            }

    cells = [
        {"cell_type": "markdown", "source": [ASSERT]},
        cell(3, "train()", {"output_type": "stream", "text": [STEPS]}, failing(gpuguard.OutOfRangeError(REPORT))),
        cell(2, ILLEGAL, failing(RuntimeError(OOM))),
    ]
    for indent in (None, 1):
        status, text, _ = command(json.dumps({"cells": cells, "nbformat": 4}, indent=indent).encode())
        assert (status, text[:13], text.endswith(f"{REPORT}\n")) == (0, "cell 2, line ", True)
    assert command(json.dumps({"cells": cells[:1]}).encode())[0] == 1


@pytest.mark.parametrize(
    ("data", "status", "words"),
    [
        (b"all is well", 1, "holds no CUDA or cache failure"),
        (f"{OOM}\n{STEPS}".encode(), 1, "went on after line 1 (GPU memory exhausted)"),
        (
            f"{uncaught(OOM)}\n{STEPS}\nCANCELLED DUE TO TIME LIMIT".encode(),
            1,
            "written late, this error was the cause",
        ),
        (TOLERATED.encode(), 1, "went on after line 1 (bad value)"),
        (FORMS["gz"][:-30], 2, "gzip cannot unpack it"),
        (FORMS["xz"][:20] + bytes(50), 2, "lzma cannot unpack it"),
        (b"\x28\xb5\x2f\xfd....", 2, "compressed with zstd"),
        (b'{"cells": [{"source": ', 2, "notebook"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_answer_gets_one_line_and_its_own_status(command, data, status, words):
    exit_status, text, complaint = command(data)
    assert (exit_status, text, complaint.count("\n")) == (status, "", 1)
    assert words in complaint


def test_a_missing_file(tmp_path, capfd):
    assert _cli.main(["explain", str(tmp_path / "gone")]) == 2
    assert "No such file" in capfd.readouterr().err


def test_the_command_reads_standard_input():
    assert "a class label is out of range" in flat(cli("explain", input=f"{THREAD}\n{CUBLAS}").stdout)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
def test_a_closed_pipe_is_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "gpuguard", "explain"]
    done = subprocess.run(command, input=ASSERT.encode(), stdout=writer, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")
def test_a_full_disk_is_no_traceback():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "gpuguard", "explain"]
        done = subprocess.run(command, input=ASSERT, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "No space left on device" in done.stderr


def test_ctrl_c_ends_the_log_and_still_gives_the_answer():
    class Hanging(io.BytesIO):
        def readinto(self, buffer):
            if size := super().readinto(buffer):
                return size
            raise KeyboardInterrupt

    assert log_files.read_file(io.BufferedReader(Hanging(ASSERT.encode()))).failure.entry.fatal


@pytest.mark.parametrize(
    "filler",
    ["step 1 loss 0.5 cuda:0   ", f"{THREAD}\n", f"{caught(OOM)}\n{STEPS}\n"],
    ids=["an endless line", "a flood of asserts", "many caught errors"],
)
def test_memory_does_not_grow_with_the_log(filler, monkeypatch):
    for size in ("_BLOCK_CHARACTERS", "_CHARACTERS_BEHIND", "_CHARACTERS_AHEAD"):
        monkeypatch.setattr(log_scan, size, 500)

    def peak_memory(count):
        chunk = filler * (2**15 // len(filler))
        tracemalloc.reset_peak()
        chunks = itertools.chain(itertools.repeat(chunk, count), [f"\n{ASSERT}"])
        assert log_files.read_text(chunks).failure.entry.fatal
        return tracemalloc.get_traced_memory()[1]

    tracemalloc.start()
    small = peak_memory(2)
    assert peak_memory(7) < small + 2**17


def test_a_warning_is_not_behind_a_death_of_another_kind():
    warning = "image.py:13: UserWarning: Failed to load image extension: libc10_cuda.so: cannot open shared object file"
    assert best(warning).entry.name == "library not found"
    for ending in (
        LAUNCHER,
        "job.sh: line 12: 4242 Killed  python train.py",
        "train.py: error: unrecognized arguments: --lr",
        uncaught("ValueError: LoRA rank must be positive"),
    ):
        assert best(warning, ending) is None, ending
    assert best(KEY_ERROR, warning) is None


def test_a_childs_error_ends_the_job_if_its_parents_does():
    for outer in (
        "RuntimeError: Caught OutOfMemoryError in replica 0 on device 0.\nOriginal ",
        "torch.multiprocessing.spawn.ProcessRaisedException: \n\n-- Process 0 terminated with the following error:\n",
    ):
        assert best(uncaught(outer) + caught(OOM), STEPS).entry.name == "GPU memory exhausted"
        assert best(caught(outer) + caught(OOM), STEPS) is None


def test_numbered_lines_and_a_notebook_whose_metadata_comes_first():
    numbered = [f"{number:6}\t{line}" for number, line in enumerate(uncaught(OOM).split("\n"))]
    cells = [{"source": [ASSERT], "outputs": [{"text": OOM}]}]
    notebook = json.dumps({"metadata": {"notes": "x" * 3000}, "cells": cells, "nbformat": 4})
    assert best(*numbered).entry.name == best(notebook).entry.name == "GPU memory exhausted"


def test_what_only_looks_like_a_known_failure():
    denied, builder = "PermissionError: [Errno 13] Permission denied:", f"{PACKAGES}/torch/utils/cpp_extension.py"
    for log in (
        uncaught("pyo3_runtime.PanicException: assertion `left == right` failed"),
        "python[123]: ../src/node.cc:123: Assertion `(x) == (0)` failed.",
        uncaught("ImportError: libtorch_python.so: undefined symbol: _PyCode_GetExtra"),
        uncaught(f"{denied} '/home/a/.nbconvert/x'"),
        uncaught(f"{denied} 'g++'", builder),
        uncaught(f"{denied} '/opt/project/op.cpp'", builder),
    ):
        assert best(log) is None, log
    assert best(uncaught(f"{denied} '/.cache/torch_extensions/a/main.cpp'")).entry.name == "unwritable cache"


def test_a_package_that_only_passes_an_error_on_is_not_blamed():
    no_kernel = uncaught("RuntimeError: CUDA error: no kernel image is available", f"{PACKAGES}/vllm/rotary.py")
    assert "Install a build of vllm" in explain(no_kernel).advice
    assert "Install a build of vllm" not in explain(no_kernel.replace("function(batch)", "torch.arange(9)")).advice
    wrapped = uncaught(f"RuntimeError: Failed to import a.b:\n{NO_CUSPARSE}", f"{PACKAGES}/transformers/utils.py")
    assert "transformers" not in explain(wrapped).advice
