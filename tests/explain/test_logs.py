"""The failures of a log and their order, in logs as people have them."""

import bz2
import gzip
import io
import itertools
import json
import lzma
import os
import random
import subprocess
import sys
import tracemalloc
import zlib

import pytest
from helpers import cli, flat, needs
from hypothesis import given, settings
from hypothesis import strategies as st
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
    uncaught,
)

import gpuguard
from gpuguard import _cli, explain
from gpuguard._explain import log_files, log_scan
from gpuguard._explain.log_scan import first_explainable

KEY_ERROR = uncaught("KeyError: 'label'")
LAUNCHER = uncaught("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
SHM = "n1:7:9 [0] include/shm.h:28 NCCL WARN Call to posix_fallocate failed : No space left on device"
NCCL_ERROR = "DistBackendError: NCCL error in: a.cpp, unhandled system error"
SEGMENT = "Error while creating shared memory segment /dev/shm/nccl-a (size 9637888)"
DURING = "\nDuring handling of the above exception, another exception occurred:\n"
DRIVER = "a.py:9: UserWarning: CUDA initialization: The NVIDIA driver on your system is too old (found version 11040)."
NO_CUSPARSE = "OSError: libcusparse.so.11: cannot open shared object file"

#: None of these is uncaught or fatal.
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
    (uncaught(OOM), "GPU memory exhausted"),
    (uncaught(CUBLAS), "cuBLAS failure"),
    (uncaught(ILLEGAL), "illegal memory access"),
    (f"{THREAD}\n{uncaught(ASSERT)}", "device-side assert"),
    (KEY_ERROR, "KeyError: 'label'"),
    (NCCL, "NCCL timeout"),
    ("srun: error: cuda-node-03: task 0: Out Of Memory", "host memory exhausted"),
]


def failures(*parts):
    return log_files.read_text(iter(["\n".join(parts)]))


def listed(*parts):
    return [(failure.location, failure.entry.name) for failure in failures(*parts)]


def best(*parts):
    return first_explainable(failures(*parts))


def line_number(failure):
    return int(failure.location.removeprefix("line "))


def test_the_uncaught_or_fatal_failure_comes_before_any_noise():
    for noise in NOISE:
        for ending, name in ENDINGS:
            first = failures(noise, ending)[0]
            assert (first.entry.name, line_number(first) > noise.count("\n") + 1) == (name, True), f"{noise}\n{ending}"


def test_quoted_source_and_tensorflows_start_are_no_failures():
    assert not failures(*NOISE[:3], *NOISE[4:7], *NOISE[-9:-2], NOISE[-1])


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


def test_an_error_that_was_caught_is_listed_after_an_uncaught_one_whatever_progress_follows():
    for between in ("Loading the validation set", STEPS, "Retrying with batch size 16", "Training finished."):
        assert [name for _, name in listed(caught(OOM), between, KEY_ERROR)] == [ENDINGS[4][1], ENDINGS[0][1]]
        assert listed(uncaught(OOM), between) == [("line 6", "GPU memory exhausted")]


def test_the_command_lists_each_kind_with_its_lines_and_explains_the_first_that_it_knows(command):
    status, text, _ = command("\n".join([WARNING, *[caught(OOM)] * 6, KEY_ERROR, LAUNCHER]).encode())
    paragraphs = text.split("\n\n")
    assert status == 0
    assert paragraphs[:2] == ["line 31: KeyError: 'label'", "gpuguard does not know this error."]
    assert "Also, line 5 (GPU memory exhausted): torch.OutOfMemoryError" in text
    assert "include line 9; line 13; line 17.\n\ngpuguard: GPU memory exhausted" in text
    assert paragraphs[-1].startswith("Also, line 1 (kernel cache unavailable, a warning)")
    assert text.count("gpuguard: ") == 1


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
    for ending, name in ENDINGS[:5]:
        for aftermath in AFTERMATH:
            assert listed(STEPS, ending, aftermath)[0] == (listed(STEPS, ending)[0][0], name), aftermath


def test_a_rank_that_only_lost_its_peer_gives_way_though_it_wrote_first():
    for lost in (uncaught("RuntimeError: Connection closed by peer [10.0.0.1]:7"), NCCL, uncaught(NCCL_ERROR)):
        for ending, name in ENDINGS[:5]:
            assert listed(lost, ending, LAUNCHER)[0][1] == name


@pytest.mark.parametrize(
    ("parts", "name", "fatal"),
    [
        ([SHM, uncaught(NCCL_ERROR)], "shared memory too small", 0),
        (["a.c:5:10: fatal error: Python.h: No such file or directory", KEY_ERROR, STEPS], "Python headers missing", 0),
        ([caught(OOM), uncaught("RuntimeError: Engine core initialization failed.")], "GPU memory exhausted", 0),
        ([caught(OOM), DURING, KEY_ERROR], "GPU memory exhausted", 0),
        ([uncaught(f"{NCCL_ERROR}\nLast error:\n{SEGMENT}")], "shared memory too small", 0),
        (["ld: cannot find -lcuda: No such file or directory", uncaught(OOM)], "GPU memory exhausted", 0),  # a probe
        ([THREAD, STEPS, uncaught(CUBLAS)], "device-side assert", 1),
        ([uncaught(CUBLAS), STEPS, THREAD], "device-side assert", 1),
        ([uncaught(ASSERT), STEPS, uncaught(OOM)], "device-side assert", 1),  # the next run of a sweep
    ],
)
def test_a_cause_beats_its_effect(parts, name, fatal):
    explanation = explain("\n".join(parts))
    assert (explanation.name, explanation.fatal) == (name, fatal)


def test_the_warning_that_says_why_there_is_no_gpu_is_listed_with_the_error():
    explanation = explain("\n".join([DRIVER, STEPS, uncaught("RuntimeError: No CUDA GPUs are available")]))
    assert (explanation.name, "line 1 (driver too old or missing, a warning)" in explanation.cause) == ("no GPU", True)


def test_the_explanation_of_a_log_names_its_other_failures():
    cause = explain("\n".join([uncaught(OOM), KEY_ERROR, caught(CUBLAS)])).cause
    assert "line 6. The log also holds line 12 (KeyError: 'label', uncaught), line 16 (cuBLAS failure)." in cause


def test_an_uncaught_error_is_listed_whatever_surrounds_it():
    surroundings = st.lists(st.sampled_from([*NOISE, *AFTERMATH, *(ending for ending, _ in ENDINGS)]), max_size=4)
    error = uncaught("RuntimeError: CUDA error: invalid device ordinal")

    @settings(max_examples=200, derandomize=True, deadline=None, database=None)
    @given(surroundings, surroundings)
    def check(before, after):
        number = "\n".join([*before, error]).count("\n") + 1
        assert (f"line {number}", "no such device") in listed(*before, error, *after)

    check()


def test_a_known_error_is_listed_however_many_unknown_ones_precede_it():
    crashes = [uncaught(f"KeyError: {'x' * number}") for number in range(1, 100)]
    found = listed(*crashes, uncaught(OOM))
    assert (len(found), found[-1][1]) == (21, "GPU memory exhausted")


def test_the_answer_does_not_depend_on_where_a_block_ends(monkeypatch):
    monkeypatch.setattr(log_scan, "_BLOCK_CHARACTERS", 400)
    wrapped = caught("CUDA out of\r\n  memory")
    for shift in range(0, 420, 7):
        steps = "." * shift + f"\n{STEPS}" * 30
        log = "\n".join([steps, wrapped, steps, uncaught(CUBLAS), steps, KEY_ERROR, steps])
        in_blocks = log_files.read_text(iter(log))
        assert [(failure.location, failure.entry.name) for failure in in_blocks] == listed(log)
        assert [failure.severity for failure in in_blocks] == [failure.severity for failure in failures(log)]
        assert len(in_blocks) == 3


def test_an_error_far_into_a_very_long_line_is_found():
    for length in (7990, 20_000):
        assert best(STEPS, f"{'token ' * (length // 6)}{OOM}").location == "line 4"


def test_the_answer_does_not_depend_on_noise_or_on_where_the_chunks_end(monkeypatch):
    monkeypatch.setattr(log_scan, "_BLOCK_CHARACTERS", 20_000)
    noise = st.text("abc \r\n\t\x1b[;0m%|\u2588\u4e0a", max_size=50)

    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(ENDINGS), noise, st.integers(0, 9000), st.integers(50, 5000))
    def check(ending, before, padding, size):
        before += "\n" + "padding\r\n" * (padding // 6) + "\x1b[1mx\x1b[0m" * padding + "\n"
        text = f"{before}{ending[0]}\n{before}"
        failure = log_files.read_text(text[at : at + size] for at in range(0, len(text), size))[0]
        alone = failures(ending[0])[0]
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
    "utf-16 big-endian": f"\ufeff{LOG}".encode("utf-16-be"),
    "utf-16 with bars": LOG.replace("epoch", "\u2501" * 500).encode("utf-16"),
    "a code page": LOG.replace("\u4e0a\u010a", "эпоха " * 500).encode("cp1251"),
    "backspaces": LOG.replace("epoch", "\b" * 500).encode(),
    "utf-16 appended": LOG[:200].encode() + LOG[200:].encode("utf-16-le"),
    "truncated in place": bytes(200_001) + LOG.encode(),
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

    with pytest.raises(gpuguard.OutOfRangeError) as raised:
        gpuguard.check_targets(pytest.importorskip("numpy").array([0, 255]), 3)
    cells = [
        {"cell_type": "markdown", "source": [ASSERT]},
        cell(3, "train()", {"output_type": "stream", "text": [STEPS]}, failing(RuntimeError(OOM))),
        cell(2, ILLEGAL, failing(raised.value)),
    ]
    for indent in (None, 1):
        status, text, _ = command(json.dumps({"cells": cells, "nbformat": 4}, indent=indent).encode())
        assert (status, text[:13], str(raised.value) in text) == (0, "cell 3, line ", True)
        assert "Also, cell 2, line " in text
    assert command(json.dumps({"cells": cells[:1]}).encode())[0] == 1


@pytest.mark.parametrize(
    ("data", "status", "words"),
    [
        (b"all is well", 1, "holds no CUDA or cache failure"),
        (b"", 1, "holds no CUDA or cache failure"),
        (f"{WARNING}\n{KEY_ERROR}".encode(), 1, "Look at line 7 (KeyError: 'label', uncaught), line 1 (kernel"),
        (FORMS["gz"][:11], 2, "gzip cannot unpack it"),
        (random.Random(0).randbytes(5000), 2, "binary file"),
        (b"PK\x03\x04....", 2, "zip"),
        (b'{"cells": ' + b"[" * 100_000, 2, "notebook"),
        (FORMS["xz"][:20] + bytes(50), 2, "lzma cannot unpack it"),
        (b"\x28\xb5\x2f\xfd....", 2, "packed with zstd"),
        (b'{"cells": [{"source": ', 2, "notebook"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_answer_gets_one_line_and_its_own_status(command, data, status, words):
    exit_status, text, complaint = command(data)
    assert (exit_status, text, complaint.count("\n")) == (status, "", 1)
    assert words in complaint


def unfinished_gz(data):
    packer = zlib.compressobj(wbits=31)
    return packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH)


@pytest.mark.parametrize(
    "data",
    [unfinished_gz(LOG.encode()), FORMS["gz"][:-4], FORMS["xz"][:-12], FORMS["gz"] + b"\x1f\x8b junk"],
    ids=["a killed writer", "a cut trailer", "xz", "a damaged second part"],
)
def test_an_unfinished_file_is_read_as_far_as_it_goes(command, data):
    status, text, complaint = command(data)
    assert (status, text) == command(LOG.encode())[:2]
    assert "unfinished or damaged" in complaint


class Endless(io.RawIOBase):
    def __init__(self, start, filler):
        self.bytes = itertools.chain(start, itertools.cycle(filler))

    def readable(self):
        return True

    def readinto(self, buffer):
        piece = bytes(itertools.islice(self.bytes, len(buffer)))
        buffer[:] = piece
        return len(piece)


@pytest.mark.parametrize(
    ("start", "filler", "limit", "words"),
    [
        (b'{"cells": [', b'"step 1",' * 500, "LARGEST_NOTEBOOK", "notebook of more than"),
        (gzip.compress(b"a"), gzip.compress(b"step 1\n" * 9000), "LARGEST_UNPACKED", "unpacks to more than"),
        (b"\0", bytes(4000), "_MOST_NULS", "binary file"),
        (b'{"weight": {"dtype": "F32"}}' * 100, random.Random(0).randbytes(4000), "_MOST_NULS", "binary file"),
    ],
    ids=["a notebook", "a gz", "zeros", "weights"],
)
def test_a_file_beyond_the_limits_is_refused_before_its_end(monkeypatch, start, filler, limit, words):
    monkeypatch.setattr(log_files, limit, 10**6)
    with pytest.raises(log_files.UnreadableLog, match=words):
        log_files.read_file(io.BufferedReader(Endless(start, filler)))


@pytest.mark.parametrize(
    "noise",
    [b"step 1\n" * 200 + random.Random(0).randbytes(50_000), b"\x1b[1mok\x1b[m\x0f\n" * 500],
    ids=["raw", "tput"],
)
def test_a_log_with_some_bytes_that_are_no_text_is_read(command, noise):
    status, text, _ = command(noise + f"\n{ASSERT}".encode())
    assert (status, "device-side assert" in text) == (0, True)


def test_no_secret_of_a_url_is_quoted(command):
    url = "https://me:hunter2@host/a.bin?X-Amz-Signature=hunter2"
    for log in (
        f"{uncaught(f'{OOM} while loading {url}')}\n{uncaught(f'OSError: {url}')}",
        uncaught(f"OSError: cannot read {'x' * 90} {url}"),
    ):
        _, text, complaint = command(log.encode())
        assert "host/a.bin" in text + complaint
        assert "hunter2" not in f"{text}{complaint}{explain(log)}"


def test_an_error_with_no_message_and_one_that_is_only_logged_below_it():
    crash = uncaught("NotImplementedError").replace("result = function(batch)", "raise NotImplementedError")
    assert listed(crash, "wandb: ConnectionError: no network") == [("line 6", "NotImplementedError")]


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


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")
def test_a_full_stderr_does_not_change_the_status():
    with open("/dev/full", "w") as full:
        done = subprocess.run([sys.executable, "-m", "gpuguard", "explain"], input=b"all is well", stderr=full)
    assert done.returncode == 1


def test_ctrl_c_ends_the_log_and_still_gives_the_answer():
    class Hanging(io.BytesIO):
        def readinto(self, buffer):
            if size := super().readinto(buffer):
                return size
            raise KeyboardInterrupt

    (failure,), (caveat,) = log_files.read_file(io.BufferedReader(Hanging(ASSERT.encode())))
    assert (failure.entry.fatal, "Ctrl-C" in caveat) == (True, True)


@pytest.mark.parametrize(
    "filler",
    ["step 1 loss 0.5 cuda:0   ", f"{THREAD}\n", f"{caught(OOM)}\n{STEPS}\n"],
    ids=["an endless line", "a flood of asserts", "many caught errors"],
)
def test_memory_does_not_grow_with_the_log(filler, monkeypatch):
    for size in ("_LINES_ABOVE", "_LINES_BELOW"):
        monkeypatch.setattr(log_scan, size, 5)
    monkeypatch.setattr(log_scan, "_BLOCK_CHARACTERS", 500)

    def peak_memory(count):
        chunk = filler * (2**15 // len(filler))
        tracemalloc.reset_peak()
        chunks = itertools.chain(itertools.repeat(chunk, count), [f"\n{ASSERT}"])
        assert log_files.read_text(chunks)[0].entry.fatal
        return tracemalloc.get_traced_memory()[1]

    tracemalloc.start()
    small = peak_memory(4)
    assert peak_memory(9) < small + 2**17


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
        assert listed(uncaught(outer) + caught(OOM), KEY_ERROR)[0][1] == "GPU memory exhausted"
        assert listed(caught(outer) + caught(OOM), KEY_ERROR)[0][1] == "KeyError: 'label'"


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
    wrapped = uncaught(f"RuntimeError: Failed to import a.b:\n{NO_CUSPARSE}", f"{PACKAGES}/transformers/utils.py")
    assert "transformers" not in explain(wrapped).advice
