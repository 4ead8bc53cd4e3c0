"""gpuguard run."""

import dataclasses
import os
import re
import shutil
import signal
import subprocess
import sys
import venv

import pytest
from helpers import ROOT, cli, needs, script

from gpuguard import _cli, _settings
from gpuguard._cli import run
from gpuguard._settings import TORCH_GROUPS

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
SETTINGS = "import sys; print(sys.modules['gpuguard._session'].session.settings)"


def test_options_become_settings_and_beat_variables():
    options = ["--mode=record", "--checks", "losses,indexing", "--no-context", "--caches=none"]
    text = cli("run", *options, sys.executable, "-c", SETTINGS, env={"GPUGUARD_MODE": "strict"}).stdout
    for setting in ("mode='record'", "checks=('losses', 'indexing')", "context=False", "caches=()", "explain=True"):
        assert setting in text


def test_the_options_for_watching_deferring_and_tolerating():
    options = "--watch all --mode deferred --tolerate 3 --no-samples --nan raise".split()
    text = cli("run", *options, sys.executable, "-c", SETTINGS).stdout
    for setting in (f"watch={TORCH_GROUPS}", "mode='deferred'", "tolerate=3", "samples=False", "nan='raise'"):
        assert setting in text


def options_by_section(capsys):
    with pytest.raises(SystemExit):
        _cli.main(["run", "--help"])
    sections = re.findall(r"^(\S.*):\n((?:  .*\n)+)", capsys.readouterr().out, re.MULTILINE)
    return {title: re.findall(r"^  (--[\w-]+)", text, re.MULTILINE) for title, text in sections}


def test_the_help_is_grouped_and_a_new_setting_needs_only_its_declaration(capsys, monkeypatch):
    sections = options_by_section(capsys)
    titles = {option: title for title, options in sections.items() for option in options}
    assert len({titles[option] for option in ("--checks", "--mode", "--samples", "--kernel")}) == 4
    title = titles["--mode"]
    assert titles["--tolerate"] == title

    field = _settings._setting(title, "warn", _settings._one_of("warn", "raise", "off"), "What to do.")
    with_novel = dataclasses.make_dataclass(
        "Settings", [("novel", str, field)], bases=(_settings.Settings,), frozen=True
    )
    monkeypatch.setattr(_settings, "Settings", with_novel)
    monkeypatch.setitem(_settings.FIELDS, "novel", field)
    assert options_by_section(capsys) == sections | {title: [*sections[title], "--novel"]}
    assert run._environment({"novel": "off"})["GPUGUARD_NOVEL"] == "off"


def test_disable_beats_a_bad_variable():
    bad = {"GPUGUARD_MODE": "fast", "GPUGUARD_CHECKS": "some"}
    assert "GPUGUARD_" in cli("run", sys.executable, "-c", "", env=bad, status=2).stderr
    done = cli("run", sys.executable, "-c", "print('fine')", env={**bad, "GPUGUARD_DISABLE": 1})
    assert (done.stdout, done.stderr) == ("fine\n", "")


def test_arguments_streams_and_exit_status_pass_through_with_no_shell(tmp_path):
    program = script(tmp_path, "import sys; print(sys.argv[1:], input()); print('e', file=sys.stderr); sys.exit(7)")
    arguments = ["--mode", "a b", "$HOME;", "", "--", "-h"]
    done = cli("run", program, *arguments, input="typed\n", status=7)
    assert (done.stdout, done.stderr) == (f"{arguments} typed\n", "e\n")


@posix
def test_signals_reach_the_program():
    program = "import time; print(flush=True); time.sleep(60)"
    command = [sys.executable, "-m", "gpuguard", "run", sys.executable, "-c", program]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        child.terminate()
    assert child.returncode == -signal.SIGTERM


@pytest.mark.slow
@needs("torch")
def test_spawned_workers_are_guarded(tmp_path):
    program = """
        import multiprocessing
        def work():
            import torch
            torch.nn.functional.cross_entropy(torch.zeros(1, 2), torch.tensor([5]))
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=work).start()
    """
    assert "OutOfRangeError: cross_entropy got target 5" in cli("run", script(tmp_path, program)).stderr


@pytest.mark.slow
@needs("torch")
@posix
def test_torchruns_workers_are_guarded(tmp_path):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    done = cli("run", "--mode=record", *launcher, "--local-addr=127.0.0.1", script(tmp_path, SETTINGS))
    assert done.stdout.count("mode='record'") == 2


def test_an_existing_sitecustomize_still_runs_and_the_path_is_as_it_was(tmp_path):
    script(tmp_path, "THEIRS = 1", name="sitecustomize.py")
    program = "import sitecustomize, sys; print(sitecustomize.THEIRS, sys.path, 'gpuguard' in sys.modules)"
    guarded = cli("run", sys.executable, "-c", program, env={"PYTHONPATH": tmp_path}).stdout
    stock = subprocess.check_output([sys.executable, "-c", program], env={**os.environ, "PYTHONPATH": str(tmp_path)})
    assert guarded.strip() == stock.decode().strip().replace("False", "True")


@posix
def test_a_python_without_gpuguard_runs_unharmed(tmp_path):
    venv.create(tmp_path, symlinks=True)
    done = cli("run", tmp_path / "bin" / "python", "-c", "print('fine')")
    assert (done.stdout, done.stderr) == ("fine\n", "")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 2, "name a command"),
        (["--mode=fast", "python"], 2, "'strict' or 'record'"),
        (["--mode=record", "--tolerate=1", "python"], 2, "Use mode='deferred'"),
        (["no-such-program"], 127, "cannot run 'no-such-program'"),
        (["A=1", "python"], 127, "Put variables before"),
    ],
)
def test_a_mistake_gets_a_clear_error(arguments, status, words):
    assert words in cli("run", *arguments, status=status).stderr


@posix
def test_the_command_is_installed_and_no_pth_file_is_shipped():
    assert shutil.which("gpuguard")
    assert not list((ROOT / "src").rglob("*.pth"))


def test_a_relative_report_folder_in_a_variable_is_the_same_for_every_child(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPUGUARD_REPORT", "findings")
    assert run._environment({"report": None})["GPUGUARD_REPORT"] == str(tmp_path / "findings")
