"""Explanations reach the user as one note on their own exception, and launch_blocking."""

import dataclasses
import multiprocessing
import operator
import os
import re
import sys
import threading
import traceback
from unittest import mock

import pytest
import torch
from helpers import INSTALL, QUICK, caught_warnings, flat, is_at_least, needs, needs_version, notes, python, run, script
from sample_logs import ASSERT, CUBLAS, ILLEGAL, THREAD, prefixed, uncaught

import gpuguard
from gpuguard._checks.async_findings import AsyncFindings
from gpuguard._diagnose.lead import lead
from gpuguard._diagnose.notes import advise
from gpuguard._session import session
from gpuguard._wiring import write_note

RAISE = "raise RuntimeError('CUDA error: an illegal memory access was encountered')"
MARK = "gpuguard: illegal memory access"
COMPILED = "Assertion `index out of bounds: 0 <= tmp4 < 9` failed."


def note_of(action, **settings):
    with pytest.raises(RuntimeError) as caught, gpuguard.guard(**settings):
        action()
    return flat(" ".join(notes(caught.value)))


@pytest.mark.parametrize("place", [RAISE, f"import threading\ndef f(): {RAISE}\nthreading.Thread(target=f).start()"])
def test_an_uncaught_error_gains_a_note_and_nothing_else(tmp_path, place):
    stock, guarded = (run(sys.executable, script(tmp_path, line, place), status=None) for line in ("pass", INSTALL))
    assert guarded.returncode == stock.returncode
    assert guarded.stderr.removeprefix(stock.stderr).startswith(MARK)
    assert guarded.stderr.count(MARK) == 1


OWN_HOOK = "import sys; sys.excepthook = lambda kind, error, traceback: print('their hook', file=sys.stderr)"


def test_a_hook_from_before_still_runs_and_sees_the_note():
    hook = "import sys; sys.excepthook = lambda kind, error, traceback: print('their hook:', *error.__notes__)"
    assert python(hook, INSTALL, RAISE, status=1).stdout.startswith(f"their hook: {MARK}")


def test_a_hook_from_later_does_not_hide_the_note():
    assert python(INSTALL, OWN_HOOK, RAISE, status=1).stderr.startswith(f"their hook\n{MARK}")


def test_the_error_is_still_shown_if_a_signals_handler_raises_while_it_is_explained():
    interrupt = """
        import signal
        from gpuguard._explain import exceptions
        signal.signal(signal.SIGINT, lambda *_: 1 / 0)
        exceptions.find_failure = lambda error: signal.raise_signal(signal.SIGINT)
    """
    stderr = python(OWN_HOOK, INSTALL, interrupt, RAISE, status=1).stderr
    assert stderr.startswith("their hook\n")
    assert "ZeroDivisionError" in stderr


def test_uninstall_restores_the_hooks():
    def hooks():
        return [sys.excepthook, sys.__excepthook__, threading.excepthook, threading.__excepthook__]

    sys.excepthook, threading.excepthook = sys.__excepthook__, threading.__excepthook__
    originals = hooks()
    gpuguard.install()
    assert not any(map(operator.is_, hooks(), originals))
    gpuguard.uninstall()
    assert all(map(operator.is_, hooks(), originals))


def test_an_embedded_console_still_gets_its_tracebacks_and_the_note():
    console = f"""
        import code
        class Console(code.InteractiveConsole):
            write = staticmethod(print)
        for line in ("1 / 0", "1 +* 1", {RAISE!r}):
            Console().push(line)
    """
    stock, guarded = python(console), python(INSTALL, console)
    assert "ZeroDivisionError" in stock.stdout
    assert guarded.stdout.startswith(stock.stdout.rstrip())
    assert (guarded.stdout.count(MARK), guarded.stderr) == (1, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")
def test_a_note_that_cannot_be_written_leaves_the_exit_status():
    silent = "import sys; sys.excepthook = lambda *_: None; import os; os.dup2(os.open('/dev/full', os.O_WRONLY), 2)"
    python(INSTALL, silent, RAISE, status=1, env={"PYTHONUNBUFFERED": None})


def test_a_healthy_job_loads_neither_the_catalogue_nor_the_notes():
    job = "import sys, torch; torch.nn.Linear(2, 1)(torch.ones(2)).sum().backward(); print(*sys.modules)"
    assert not re.findall(r"gpuguard\.(?:_explain\.(?:catalogue|log)|_diagnose\.notes)\S*", python(INSTALL, job).stdout)


@needs("IPython")
def test_ipython_is_patched_only_while_gpuguard_is_on():
    from IPython.core.interactiveshell import InteractiveShell

    original = InteractiveShell.showtraceback
    for _ in range(2):
        with gpuguard.guard():
            assert vars(InteractiveShell)["showtraceback"].__wrapped__ is original
        assert InteractiveShell.showtraceback is original


def test_uninstall_keeps_a_hook_that_came_later():
    name = sys.excepthook.__name__
    gpuguard.install()
    assert sys.excepthook.__name__ == name
    sys.excepthook = threading.excepthook = print
    gpuguard.uninstall()
    assert sys.excepthook is threading.excepthook is print


def test_nested_scopes_add_one_note_and_explain_false_adds_none():
    assert note_of(gpuguard.guard()(lambda: exec(RAISE))).count(MARK) == 1
    assert note_of(lambda: exec(RAISE), explain=False) == ""


class Unprintable(RuntimeError):
    def __str__(self):
        raise ValueError


class WithOddNotes(RuntimeError):
    __notes__ = 5


@dataclasses.dataclass(frozen=True)
class Frozen(RuntimeError):
    message: str


@pytest.mark.parametrize("kind", [Unprintable, WithOddNotes, Frozen])
def test_an_error_that_cannot_be_read_or_take_a_note_is_left_alone(kind):
    gpuguard.install()
    error = kind(ILLEGAL)
    session.annotate(error)
    assert "__notes__" not in vars(error)
    assert gpuguard.status().guards["explain"].state == "active"


@needs("ipykernel")
def test_in_a_real_jupyter_kernel(tmp_path):
    from jupyter_client.manager import KernelManager

    os.environ |= {"IPYTHONDIR": str(tmp_path), "JUPYTER_RUNTIME_DIR": str(tmp_path)}
    manager = KernelManager(ip="127.0.0.1")
    manager.start_kernel()
    client = manager.client()
    try:
        client.wait_for_ready(120)
        replies = [client.execute_interactive(cell, timeout=120)["content"] for cell in (RAISE, INSTALL, RAISE)]
    finally:
        manager.shutdown_kernel(now=True)
    assert [reply.get("ename") for reply in replies] == ["RuntimeError", None, "RuntimeError"]
    assert ["".join(reply["traceback"]).count(MARK) for reply in replies[::2]] == [0, 1]


def calls_in(note):
    return re.findall(r"gpuguard\.(?:install|guard)\(.*?\)", note)


@pytest.mark.parametrize(
    ("chosen", "error", "call"),
    [
        ({}, ASSERT, 'watch="all"'),
        ({"checks": ()}, ASSERT, 'checks=[], watch="all"'),
        ({"mode": "record", "caches": "triton"}, CUBLAS, 'mode="record", caches=["triton"], watch="all"'),
        ({"kernel": "torch", "watch": "all"}, ASSERT, 'kernel="torch", watch="all", checks="all"'),
        pytest.param({"checks": "all"}, COMPILED, 'checks="all", compiled=True', marks=needs_version("torch", "2.6")),
    ],
)
def test_the_advice_is_one_call_that_keeps_what_was_chosen(chosen, error, call):
    gpuguard.install(**chosen)
    assert calls_in(str(gpuguard.explain(RuntimeError(error)))) == [f"gpuguard.install({call})"]


@pytest.mark.parametrize("chosen", [{}, {"kernel": "torch"}, {"mode": "record"}, {"checks": "losses"}, {"watch": ()}])
def test_following_the_advice_turns_nothing_off(chosen):
    def covered():
        settings = session.settings
        return {*settings.checked, *settings.watched, *["indexing"] * settings.watches_indexing_in_training}

    for error in (ASSERT, THREAD, COMPILED, CUBLAS):
        gpuguard.install(**chosen)
        before = covered()
        (call,) = calls_in(gpuguard.explain(RuntimeError(error)).advice)
        eval(call)
        assert covered() >= before, call


def test_the_advice_on_compiled_code_works_on_this_version_of_torch():
    gpuguard.install()
    advice = gpuguard.explain(RuntimeError(COMPILED)).advice
    (call,) = calls_in(advice)
    eval(call)
    can_check = gpuguard.status().guards["compiled"].state in ("active", "waiting")
    assert can_check == is_at_least("torch", "2.6")
    assert ("without torch.compile" in advice) != can_check


def compiled_lookup():
    """Inductor's passes, with the graph run as it then stands, since the simulator cannot run generated code."""
    from torch._inductor import compile_fx

    def inner(graph, inputs, **_):
        with compile_fx.V.set_fake_mode(torch._guards.detect_fake_mode(inputs)):
            compile_fx._recursive_post_grad_passes(graph, is_inference=True)
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    def backend(*graph):
        return compile_fx.compile_fx(*graph, inner_compile=inner)

    torch._inductor.config.force_disable_caches = True
    return torch.compile(lambda table, index: table[index], backend=backend)


def late_lookup():
    """Its bad value comes after a watched call site has stopped waiting."""

    def look_up(table, index):
        return [table[rows] for rows in [index * 0] * 101 + [index]][-1]

    return look_up


def lookup_in_inference_mode():
    """A program that trains is watched by default, but not here."""
    torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    return torch.inference_mode()(lambda table, index: table[index])


def last_words(call, make_lookup):
    """What a fresh process says as it dies of a bad index, after this call."""

    def fail(connection):
        eval(call)
        try:
            make_lookup()(torch.zeros(2, device="cuda"), torch.tensor([5], device="cuda")).item()
        except RuntimeError as error:
            session.annotate(error)
            connection.send("".join(traceback.format_exception(error)))

    reader, writer = multiprocessing.Pipe(duplex=False)
    (child := multiprocessing.get_context("fork").Process(target=fail, args=[writer])).start()
    writer.close()
    text = reader.recv()
    child.join()
    return text


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("arguments", "make_lookup", "wanted"),
    [
        ("", lambda: operator.getitem, 'watch="all"'),
        ("", late_lookup, 'watch="all"'),
        ("", lookup_in_inference_mode, 'watch="all"'),
        ('checks="losses", mode="deferred"', late_lookup, 'checks=["losses"], mode="deferred", watch="all"'),
        ('kernel="torch"', late_lookup, 'kernel="torch", checks="all"'),
        ("", compiled_lookup, 'watch="all", compiled=True'),
    ],
)
def test_following_the_advice_names_the_value(arguments, make_lookup, wanted):
    if make_lookup is compiled_lookup:  # once, for both processes
        exec(f"{QUICK}import torch._inductor.compile_fx")
    before = last_words(f"gpuguard.install({arguments})", make_lookup)
    assert (calls_in(before), "got index 5" in before) == ([f"gpuguard.install({wanted})"], False)
    after = last_words(calls_in(before)[0], make_lookup)
    assert not calls_in(after)
    assert re.search(r"(?s)got index 5.*where +\S*test_notes\.py", gpuguard.explain(after).cause)


@pytest.mark.slow
@needs_version("torch", "2.6")
def test_following_the_advice_names_the_value_in_code_compiled_for_the_cpu():
    def look_up():
        torch._dynamo.reset()
        torch.compile(lambda table, index: table[index] + 1)(torch.zeros(3), torch.tensor([5, 1]))

    exec(QUICK)
    gpuguard.install()
    with pytest.raises(RuntimeError, match="index out of bounds") as caught:
        look_up()
    session.annotate(caught.value)
    (call,) = calls_in(notes(caught.value)[0])
    assert "compiled=True" in call
    eval(call)
    with pytest.raises(gpuguard.OutOfRangeError, match="got index 5"):
        look_up()


@pytest.mark.parametrize(("chosen", "error"), [({"watch": "all"}, ASSERT), ({}, ILLEGAL)])
def test_where_no_check_would_say_more_only_launch_blocking_is_advised(chosen, error):
    gpuguard.install(**chosen)
    advice = gpuguard.explain(RuntimeError(error)).advice
    assert (calls_in(advice), "launch_blocking=True" in advice) == ([], True)
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
    assert "launch_blocking" not in gpuguard.explain(RuntimeError(error)).advice


def test_in_a_scope_the_advice_is_for_the_scope():
    def fail():
        raise RuntimeError(ASSERT)

    (call,) = calls_in(note_of(fail, checks="losses"))
    assert call == 'gpuguard.guard(checks=["losses"], mode="strict", tolerate=0, watch="all")'


def test_a_note_is_printed_once_in_a_chain_of_errors():
    def fail_again():
        try:
            gpuguard.guard()(lambda: exec(RAISE))()
        finally:
            exec(RAISE)

    with pytest.raises(RuntimeError) as caught, gpuguard.guard():
        fail_again()
    text = "".join(traceback.format_exception(caught.value))
    assert text.count(MARK) == 1

    with pytest.raises(RuntimeError) as caught, gpuguard.guard():
        raise RuntimeError(f"A worker failed:\n{text}")
    assert not notes(caught.value)


@pytest.mark.faults
def test_a_fault_while_explaining_is_told_and_hides_nothing(monkeypatch):
    monkeypatch.setattr(advise, "rerun_advice", lambda *_: 1 / 0)
    gpuguard.install()
    with caught_warnings() as texts:
        assert note_of(lambda: exec(RAISE)) == ""
    assert ["ZeroDivisionError" in text for text in texts] == [True]
    assert gpuguard.status().guards["explain"].state == "failed"


def note_for(text, findings=(), find_lead=lambda: None, **settings):
    """The note in a process that has these findings, each with whether it surely is the cause."""
    gpuguard.install(**settings)
    with (
        mock.patch.object(AsyncFindings, "notes_for_error", lambda *_: list(findings)),
        mock.patch.object(lead, "find_lead", lambda deliveries: find_lead()),
        mock.patch.object(
            write_note, "_distribution_note", lambda _, error: "gpuguard: a file" if "json" in str(error) else None
        ),
    ):
        session.annotate(error := RuntimeError(text))
    return "".join(notes(error))


def test_findings_and_other_notes_are_delivered():
    def headlines(text, is_the_cause, **settings):
        return re.findall("gpuguard: (.*)", note_for(text, [("gpuguard: 38", is_the_cause)], **settings))

    assert headlines(ASSERT, True) == headlines(ASSERT, False, explain=False) == ["38"]
    assert headlines(ASSERT, False) == ["38", "device-side assert"]
    assert headlines(ILLEGAL, True) == ["38", "illegal memory access"]
    assert headlines("bad json", True) == ["a file"]


LEAD = (
    "The last batch held a value that none of the 159 before it did: class_labels has 91, where they had 0..79. "
    "It is in dataset[137], images/0137.jpg."
)


def test_only_an_assert_or_an_illegal_access_with_no_finding_gets_a_lead():
    for text in (ASSERT, ILLEGAL):
        assert f" lead {LEAD} advice " in flat(note_for(text, find_lead=lambda: LEAD))
        assert "lead" not in note_for(text, find_lead=lambda: None)
        assert "lead" not in note_for(text, [("gpuguard: 38", True)], lambda: LEAD)
    assert "lead" not in note_for("CUDA out of memory.", find_lead=lambda: LEAD)


def test_a_lead_is_read_back_from_the_log():
    for text in (ASSERT, ILLEGAL):
        note = note_for(text, find_lead=lambda: LEAD)
        log = prefixed("[rank1]: ", f"{uncaught(text)}\n{note}")
        assert f" lead {LEAD} advice " in flat(gpuguard.explain(log))
    assert LEAD in gpuguard.explain(f"{THREAD}\n{uncaught(ASSERT)}\n{note_for(ASSERT, find_lead=lambda: LEAD)}").cause


@pytest.mark.faults
def test_a_bug_in_finding_the_lead_costs_only_the_lead():
    with caught_warnings() as texts:
        assert note_for(ILLEGAL, find_lead=lambda: 1 / 0) == note_for(ILLEGAL)
    assert ["ZeroDivisionError" in text for text in texts] == [True]


@pytest.mark.simulator
@pytest.mark.parametrize("watchdog", ["on", "off"])
def test_error_719(watchdog):
    from simulator import controls

    os.environ.update({"SIMULATOR_WATCHDOG": "1"} if watchdog == "on" else {})

    torch.backends.cudnn.enabled = True  # The simulator turns it off.

    def train():
        loss = torch.ones(2, device="cuda").sum()
        controls.inject_fault(719)
        loss.item()

    note = note_of(train)
    facts = [
        "719",
        "only noticed it",
        "Restart",
        f"watchdog is {watchdog}",
        "No cure is certain",
        "Xid",
        "cudnn.enabled",
    ]
    places = [note.index(fact) for fact in facts]
    assert places == sorted(places)
    assert "Windows" not in note


@pytest.mark.gpu
def test_launch_blocking_moves_the_error_to_its_own_line():
    gpuguard.install(checks=(), launch_blocking=True)
    with pytest.raises(RuntimeError, match="device-side assert"):
        torch.zeros(2, device="cuda")[torch.tensor([5], device="cuda")]


@pytest.mark.gpu
def test_launch_blocking_warns_when_it_is_too_late():
    torch.zeros(1, device="cuda")
    with caught_warnings() as texts:
        gpuguard.install(launch_blocking=True)
    assert ["too late" in text for text in texts] == [True]
    assert "CUDA_LAUNCH_BLOCKING" not in os.environ
    assert gpuguard.status().guards["launch_blocking"].state == "failed"


def test_launch_blocking_is_undone():
    with gpuguard.guard(launch_blocking=True):
        assert os.environ["CUDA_LAUNCH_BLOCKING"] == "1"
    assert "CUDA_LAUNCH_BLOCKING" not in os.environ


@pytest.mark.parametrize(
    ("line", "arguments", "what"),
    [("CUDA_LAUNCH_BLOCKING = 1", [], "a Python variable"), ("pass", ["CUDA_LAUNCH_BLOCKING=1"], "an argument")],
)
def test_both_ways_to_misplace_the_variable_are_recognised(tmp_path, line, arguments, what):
    stderr = run(sys.executable, script(tmp_path, INSTALL, line, RAISE), *arguments, status=1).stderr
    assert f"CUDA_LAUNCH_BLOCKING is {what}" in flat(stderr)
