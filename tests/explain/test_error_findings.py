"""An explained error is one finding, and torchrun's root cause if it ended the rank."""

import ctypes
import json
import os
import pickle
import resource
import traceback

import pytest
import torch
from helpers import INSTALL, flat, notes, python
from sample_logs import ILLEGAL, NCCL, OOM

import gpuguard
from gpuguard._explain.error_notes import FindingNote, add_note
from gpuguard._session import session


def test_an_explained_error_is_one_finding_however_many_scopes_and_wrappers_it_passes():
    def step():
        with gpuguard.guard(), gpuguard.guard():
            raise RuntimeError(f"{OOM} https://me:hunter2@host/a")

    def train():
        try:
            step()
        except RuntimeError as error:
            raise ValueError("the step failed") from error

    with pytest.raises(ValueError, match="step failed") as raised, gpuguard.guard():
        train()
    (finding,) = gpuguard.findings()
    assert (finding.kind, finding.outcome, finding.sample) == ("error", "raised", None)
    assert (finding.filename, finding.lineno) == (__file__, step.__code__.co_firstlineno + 2)
    assert finding.message.startswith("GPU memory exhausted\n  error    RuntimeError: torch.OutOfMemoryError")
    assert finding.hint in flat(finding.message)
    assert "hunter2" not in finding.message
    assert b"gpuguard._" not in pickle.dumps(raised.value.__cause__)


def test_the_line_of_an_asynchronous_error_is_no_fact():
    with pytest.raises(RuntimeError), gpuguard.guard():
        raise RuntimeError(ILLEGAL)
    assert [(finding.kind, finding.lineno) for finding in gpuguard.findings()] == [("error", None)]


def test_what_adds_no_finding():
    gpuguard.install()
    assert gpuguard.explain(RuntimeError(OOM))
    session.annotate(KeyError("label"))
    known = RuntimeError(OOM)
    add_note(known, FindingNote("gpuguard saw this."))
    session.annotate(known)
    assert len(notes(known)) == 2
    gpuguard.install(explain=False)
    session.annotate(RuntimeError(OOM))
    assert gpuguard.findings() == []


def test_a_note_on_a_nan_that_a_distribution_refused_counts_as_an_explanation():
    logits = torch.zeros(2, requires_grad=True).sub(1).sqrt()
    with pytest.raises(ValueError, match="logits") as raised, gpuguard.guard():
        torch.distributions.Categorical(logits=logits)
    (finding,) = gpuguard.findings()
    assert (finding.kind, "sqrt" in finding.message) == ("error", True)
    assert "sqrt" in gpuguard.explain("".join(traceback.format_exception(raised.value))).cause


class Crashing(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return ctypes.string_at(0) if index == 2 else index


@pytest.mark.parametrize("samples", [True, False])
def test_a_workers_real_segmentation_fault(samples, capfd):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with pytest.raises(RuntimeError) as raised, gpuguard.guard(samples=samples):
        list(torch.utils.data.DataLoader(Crashing(), batch_size=None, num_workers=1))
    assert "gpuguard: worker crashed" in "".join(notes(raised.value))
    assert [finding.kind for finding in gpuguard.findings()] == ["error"]
    assert gpuguard.explain(capfd.readouterr().err).name == "worker crashed"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")
def test_a_real_checkpoint_on_a_full_disk_and_one_that_was_cut_off(tmp_path):
    with pytest.raises(RuntimeError) as raised:
        torch.save(torch.zeros(10**5), "/dev/full")
    assert gpuguard.explain(raised.value).name == "checkpoint not written"
    torch.save(torch.zeros(10**5), tmp_path / "a.pt")
    os.truncate(tmp_path / "a.pt", 200_000)
    with pytest.raises(RuntimeError) as raised:
        torch.load(tmp_path / "a.pt", weights_only=True)
    assert gpuguard.explain(raised.value).name == "damaged checkpoint"


def test_out_of_memory_gets_the_lead_of_a_batch_far_larger_than_any_before():
    gpuguard.install()
    samples = [torch.zeros(4000 if index == 150 else 20 + index % 7) for index in range(160)]
    for batch in torch.utils.data.DataLoader(samples):
        if batch.numel() > 1000:
            error = RuntimeError(OOM)
            session.annotate(error)
    assert "dataset[150]" in flat(notes(error)[0].partition("  lead  ")[2])


FAIL = f"raise RuntimeError({OOM!r})"


@pytest.mark.parametrize(
    ("program", "is_claimed"),
    [
        (FAIL, True),
        (f"with gpuguard.guard(): {FAIL}", True),
        (f"sys.excepthook = lambda *_: None\nwith gpuguard.guard(): {FAIL}", True),
        ("raise KeyError('label')", False),
        (f"raise RuntimeError({NCCL!r})", False),
        (f"def work(): {FAIL}\nthreading.Thread(target=work).start()", False),
        (f"import code; code.InteractiveConsole().push({FAIL!r})", False),
        (f"def f():\n try: {FAIL}\n except RuntimeError: sys.excepthook(*sys.exc_info())\nf()", False),
        (f"try: {FAIL}\nexcept RuntimeError: sys.excepthook(*sys.exc_info())", False),
    ],
    ids=["uncaught", "a scope", "their hook", "unknown", "a lost peer", "a thread", "a console", "survived", "at top"],
)
def test_torchruns_error_file(tmp_path, program, is_claimed):
    file = tmp_path / "error.json"
    python(INSTALL, "import sys, threading", program, env={"TORCHELASTIC_ERROR_FILE": file}, status=None)
    assert file.exists() == is_claimed
    if is_claimed:
        assert "gpuguard: GPU memory exhausted" in json.loads(file.read_text())["message"]["message"]


@pytest.mark.parametrize("is_caught", [False, True])
def test_without_install_only_an_error_that_ends_the_rank_is_its_root_cause(tmp_path, is_caught):
    file = tmp_path / "error.json"
    fail = "gpuguard.check_targets(numpy.array([0, 38]), 3)"
    program = f"code.InteractiveConsole(globals()).push({fail!r})" if is_caught else fail
    python("import code, gpuguard, numpy", program, env={"TORCHELASTIC_ERROR_FILE": file}, status=int(not is_caught))
    assert file.exists() != is_caught
