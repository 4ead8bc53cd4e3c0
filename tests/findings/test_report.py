"""`report=FOLDER`, and the command that merges it."""

import json
import os
import sys
import tracemalloc

import pytest
from helpers import ROOT, cli, needs, python
from hypothesis import given
from hypothesis import strategies as st

from gpuguard import Finding
from gpuguard._findings.report_file import read_folder

BAD_LABEL = """
    import numpy
    def find():
        try:
            gpuguard.check_targets(numpy.array([0, 38]), 19)
        except gpuguard.OutOfRangeError:
            pass
"""


def line(**fields):
    defaults = {"kind": "bad_sample", "outcome": "skipped", "message": "skipped it", "time": 5.0}
    return json.dumps({"format": 1, **Finding(**defaults | fields).to_dict()}) + "\n"


def write(folder, name, *lines):
    (folder / f"gpuguard-{name}.jsonl").write_text("".join(lines), encoding="utf-8")


def test_a_job_with_no_finding_writes_nothing_and_neither_does_one_that_did_not_ask(tmp_path):
    python("import gpuguard; gpuguard.install(report='report')", cwd=tmp_path)
    python("import gpuguard; gpuguard.install()", BAD_LABEL, "find()", cwd=tmp_path)
    assert list(tmp_path.iterdir()) == []
    assert "has no finding" in cli("report", tmp_path / "report", status=2).stderr
    assert cli("report", tmp_path).stdout.startswith("There was no failure.")


@needs("numpy")
@pytest.mark.parametrize("way", ["argument", "variable", "option"])
def test_a_finding_is_on_disk_before_a_kill(way, tmp_path):
    install = {"argument": "gpuguard.install(report='a/b')", "variable": "gpuguard.install()", "option": ""}[way]
    program = "\n".join(["import gpuguard, os", install, BAD_LABEL.replace("\n    ", "\n"), "os.chdir('..'); find()"])
    program += "; os.kill(os.getpid(), 9)"
    if way == "option":
        done = cli("run", "--report", "a/b", sys.executable, "-c", program, cwd=tmp_path, status=None)
    else:
        done = python(program, cwd=tmp_path, status=None, env={"GPUGUARD_REPORT": "a/b" if way == "variable" else None})
    assert done.returncode in (9, -9)
    (found,) = json.loads(cli("report", tmp_path / "a" / "b", "--json").stdout)
    assert (found["kind"], found["outcome"], found["value"]) == ("out_of_range", "raised", 38)


@needs("numpy")
@pytest.mark.skipif(os.name == "nt", reason="needs a limit on the size of files")
@pytest.mark.parametrize(
    "harm", ["open('report', 'w').close()", "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))"]
)
def test_an_unwritable_folder_or_a_full_disk_gives_one_warning(harm, tmp_path):
    program = ["import gpuguard; gpuguard.install(report='report')", BAD_LABEL, harm, "find(); find(); find()"]
    done = python(*program, "print(len(gpuguard.findings()))", cwd=tmp_path, env={"PYTHONDONTWRITEBYTECODE": 1})
    assert (done.stdout, done.stderr.count("cannot write its report")) == ("3\n", 1)


def test_the_first_failure_comes_first_and_each_sample_once(tmp_path):
    train = {"dataset": "Rows (length 90)", "sample": 50, "source": "a.png", "message": "dataset[50], a.png"}
    valid = {"dataset": "Rows (length 60)", "sample": 50, "source": "b.png", "message": "dataset[50], b.png"}
    peer = line(kind="error", outcome="raised", message="lost its peer", rank=0, time=9.0)
    fault = line(kind="out_of_range", outcome="raised", message="got 38\n  where \x1b[2J", rank=1, time=8.0)
    write(tmp_path, "0", line(**train, rank=0), line(**valid, rank=0), peer)
    write(tmp_path, "1", line(**train, rank=1, time=1.0), fault)
    (tmp_path / "metrics.jsonl").write_text('{"loss": 1}\n')
    done = cli("report", tmp_path)
    assert done.stderr == ""
    assert done.stdout.splitlines()[:3] == ["The first failure was raised on rank 1:", "  got 38", r"    where \x1b[2J"]
    assert done.stdout.count("a.png") == done.stdout.count("b.png") == done.stdout.count("lost its peer") == 1
    merged = json.loads(cli("report", tmp_path, "--json").stdout)
    assert [(each["time"], each["rank"]) for each in merged] == [(1, 1), (5, 0), (8, 1), (9, 0)]


def test_a_file_that_is_cut_anywhere_gives_its_whole_lines(tmp_path):
    lines = [line(sample=sample) for sample in range(3)]

    @given(st.integers(0, len("".join(lines))))
    def check(length):
        text = "".join(lines)[:length]
        write(tmp_path, "0", text)
        complaints = []
        whole = text.count("}")
        assert [each.sample for each in read_folder(tmp_path, complaints.append)] == list(range(whole))
        assert len(complaints) == (text.count("{") > whole)

    check()


def test_a_file_that_windows_has_saved_and_damaged_lines(tmp_path):
    damaged = ["[]\n", '{"format": 1}\n', line(sample=2).replace('"time": 5.0', '"time": "noon"'), "\0\0\n"]
    write(tmp_path, "0", "\ufeff", line(sample=1).replace("\n", "\r\n"), "\n", *damaged, line(sample=3))
    done = cli("report", tmp_path, "--json")
    assert [each["sample"] for each in json.loads(done.stdout)] == [1, 3]
    assert "line 3 of gpuguard-0.jsonl" in done.stderr and "3 more" in done.stderr


def test_a_newer_format_is_refused(tmp_path):
    write(tmp_path, "0", line(sample=1), '{"format": 2, "all": "new"}\n')
    done = cli("report", tmp_path, status=2)
    assert done.stdout == "" and "format 2" in done.stderr and "Upgrade gpuguard" in done.stderr


def test_memory_does_not_grow_with_repeated_lines(tmp_path):
    def peak(repeats):
        write(tmp_path, "0", *[line(sample=sample) for sample in range(10)] * repeats)
        tracemalloc.start()
        assert len(read_folder(tmp_path, print)) == 10
        bytes_at_peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return bytes_at_peak

    # One of Python's own tables may happen to grow during one reading, but not during both.
    assert min(peak(1000), peak(1000)) < 1.5 * peak(10)


def test_a_report_of_format_1_opens_whole():
    folder = ROOT / "tests" / "stored" / "report_0.4.0"
    lines = [json.loads(text) for path in folder.iterdir() for text in path.read_text().splitlines()]
    merged = json.loads(cli("report", folder, "--json").stdout)
    assert [{"format": 1, **each} for each in merged] == sorted(lines, key=lambda each: each["time"])
    assert {each["kind"] for each in merged} == {"out_of_range", "non_finite", "bad_sample", "error"}
