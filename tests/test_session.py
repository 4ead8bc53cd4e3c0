"""The ways in, the settings, and status()."""

import asyncio
import inspect
import os
import re
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import INSTALL, caught_warnings, cli, python
from hypothesis import given
from hypothesis import strategies as st

import gpuguard
from gpuguard import OutOfRangeError
from gpuguard._session import session

PROBES = {
    "losses": lambda: F.cross_entropy(torch.zeros(1, 2), torch.tensor([2])),
    "embeddings": lambda: F.embedding_bag(torch.tensor([[2]]), torch.zeros(2, 1), mode="max"),
    "sampling": lambda: torch.bernoulli(torch.tensor([2.0])),
    "indexing": lambda: torch.zeros(2)[torch.tensor([2])],
}
TORCH_BOUND = ("gpuguard._checks", "gpuguard._torch", "gpuguard._cuda.")
DEFAULT, ALL = {"losses", "embeddings"}, set(PROBES)


def is_checked(group):
    with pytest.raises((IndexError, RuntimeError)) as caught:
        PROBES[group]()
    return isinstance(caught.value, OutOfRangeError)


def checked():
    return set(filter(is_checked, PROBES))


def patched():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key("aten::embedding", "BackendSelect")
    return sys.excepthook, threading.excepthook, torch.autograd.Variable._execution_engine, has_kernel


def test_a_second_install_replaces_the_first():
    assert checked() == set()
    gpuguard.install()
    assert checked() == DEFAULT
    gpuguard.install(checks=["indexing"])
    assert checked() == {"indexing"}
    gpuguard.install(checks=())
    assert checked() == set()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the kernels stay registered")
def test_uninstall_puts_everything_back():
    before = patched()
    gpuguard.install()
    assert patched() != before
    gpuguard.uninstall()
    gpuguard.uninstall()
    assert patched() == before
    assert checked() == set()


def test_a_scope_checks_everything_strictly_and_inherits_the_rest():
    gpuguard.install(mode="record", kernel="torch")
    with gpuguard.guard():
        assert checked() == ALL
        assert (session.settings.mode, session.settings.kernel) == ("strict", "torch")
    assert checked() == DEFAULT
    assert session.settings.mode == "record"


def test_the_newest_open_scope_wins_in_any_order_of_closing():
    @given(st.lists(st.sampled_from(sorted(ALL)), max_size=4), st.permutations(range(4)))
    def check(groups, order):
        scopes = [(group, gpuguard.guard(checks=group)) for group in groups]
        for _, scope in scopes:
            scope.__enter__()
        for choice in order[: len(scopes)]:
            assert checked() == {scopes[-1][0]}
            scopes.pop(choice % len(scopes))[1].__exit__(None, None, None)
        assert checked() == set()

    check()


def test_the_decorator_covers_functions_generators_and_coroutines():
    @gpuguard.guard()
    def function(depth=2):
        return function(depth - 1) & checked() if depth else checked()

    @gpuguard.guard()
    def generator():
        yield checked()

    @gpuguard.guard()
    async def coroutine():
        await asyncio.sleep(0)
        return checked()

    assert [function(), *generator(), asyncio.run(coroutine())] == [ALL] * 3
    assert checked() == set()
    assert str(inspect.signature(function)) == "(depth=2)"


def test_the_decorator_without_parentheses_says_so():
    with pytest.raises(TypeError, match=r"@gpuguard.guard\(\)"):
        gpuguard.guard(checked)


def test_an_argument_beats_its_variable_and_disable_beats_both():
    os.environ["GPUGUARD_CHECKS"] = "losses, indexing"
    gpuguard.install()
    assert checked() == {"losses", "indexing"}
    gpuguard.install(checks="sampling")
    assert checked() == {"sampling"}
    os.environ["GPUGUARD_DISABLE"] = "1"
    gpuguard.install(checks="all")
    with gpuguard.guard():
        assert checked() == set()
    assert "GPUGUARD_DISABLE" in gpuguard.status().guards["checks"].reason


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"checks": "loses"}, "'losses', 'embeddings'"),
        ({"checks": [1]}, "'losses'"),
        ({"checks": None}, "'none'"),
        ({"mode": "fast"}, "'strict' or .*'record'"),
        ({"kernel": 3}, "'fused' or 'torch'"),
        ({"caches": ["pip"]}, "'triton'"),
        ({"cache_dir": 5}, "folder"),
        ({"context": "maybe"}, "True or False"),
        ({"check": "all"}, "checks, watch"),
    ],
)
@pytest.mark.parametrize("way", [gpuguard.install, gpuguard.guard])
def test_a_bad_setting_lists_the_valid_ones_and_changes_nothing(way, settings, words):
    gpuguard.install(checks="indexing")
    with pytest.raises(ValueError, match=words):
        way(**settings)
    assert checked() == {"indexing"}


def test_a_bad_variable_is_named():
    os.environ["GPUGUARD_MODE"] = "fast"
    with pytest.raises(ValueError, match="GPUGUARD_MODE='fast'"):
        gpuguard.install()
    assert checked() == set()


def test_status_is_a_table_of_guards_and_caches():
    assert {guard.state for guard in gpuguard.status().guards.values()} == {"off"}
    gpuguard.install()
    status = gpuguard.status()
    assert (status.guards["checks"].state, status.guards["kernel"].state) == ("active", "waiting")
    assert "compiled code is unchecked" in status.guards["compiled"].reason
    assert {line.split()[0] for line in str(status).splitlines() if line} >= {*status.guards, *status.caches}


def test_install_imports_nothing_heavy_and_waits_for_torch():
    python(
        """
        import sys
        import gpuguard.auto
        assert not {"torch", "cupy", "numpy", "triton", "tqdm"} & sys.modules.keys()
        assert gpuguard.status().guards["checks"].state == "waiting"
        import torch
        assert gpuguard.status().guards["checks"].state == "active"
        assert not {"torch._dynamo", "torch._inductor", "sympy"} & sys.modules.keys()
        """,
        env={"PYTHONWARNINGS": "error::UserWarning"},
    )


@pytest.mark.simulator
def test_install_starts_no_cuda():
    from simulator import controls

    gpuguard.install(checks="all", launch_blocking=True, compiled=True)
    gpuguard.status()
    F.cross_entropy(torch.zeros(1, 2, requires_grad=True), torch.tensor([1])).item()
    assert not controls.started()


def test_install_takes_a_small_part_of_the_time_of_importing_torch():
    timer = "import time; start = time.process_time()\n{}\nprint(time.process_time() - start)"
    ours = min(float(python(timer.format(INSTALL)).stdout) for _ in range(3))
    assert ours < 0.1 * float(python(timer.format("import torch")).stdout)


@pytest.mark.parametrize(
    ("name", "failed"),
    [
        ("_dispatch_keyset_full_after", ["checks", "watch", "indexing"]),
        ("_ImperativeEngine", ["context", "indexing", "nan"]),
    ],
)
def test_a_missing_private_name_stops_only_the_guards_that_need_it_with_one_warning_each(name, failed):
    for module in [module for module in sys.modules if module.startswith(TORCH_BOUND)]:
        del sys.modules[module]
    delattr(torch._C, name)
    with caught_warnings() as texts:
        gpuguard.install()
        gpuguard.install()
    assert len(texts) == len(failed)
    assert name in texts[0]
    assert [name for name, guard in gpuguard.status().guards.items() if guard.state == "failed"] == failed
    assert checked() == (set() if "checks" in failed else DEFAULT)


def test_a_failing_guard_does_not_kill_the_job_even_if_warnings_are_errors():
    done = python(
        "import torch; del torch._C._dispatch_keyset_full_after",
        "import warnings; warnings.simplefilter('error')",
        INSTALL,
    )
    assert done.stderr.count("GuardWarning: gpuguard's checks guard failed") == 1


def test_only_the_documented_names_are_public():
    assert {name for name in vars(gpuguard) if not name.startswith("_")} - {"pytest_plugin"} == set(gpuguard.__all__)


@pytest.mark.parametrize(
    ("settings", "checked_groups", "watched_groups"),
    [
        ({}, "losses embeddings", "sampling gather"),
        ({"checks": "indexing"}, "gather indexing", ""),
        ({"checks": "gather", "watch": "all"}, "gather", "losses embeddings sampling indexing"),
        ({"checks": (), "watch": "indexing"}, "", "gather indexing"),
    ],
)
def test_status_says_of_each_group_whether_it_is_checked_watched_or_off(settings, checked_groups, watched_groups):
    expected = dict.fromkeys(["losses", "embeddings", "sampling", "gather", "indexing", "cupy"], "off")
    assert gpuguard.status().groups == expected
    gpuguard.install(**settings)
    expected |= dict.fromkeys(checked_groups.split(), "checked") | dict.fromkeys(watched_groups.split(), "watched")
    if not settings:
        expected["indexing"] = "waiting"
    assert gpuguard.status().groups == expected
    assert set(expected.items()) <= {tuple(line.split()[:2]) for line in str(gpuguard.status()).splitlines()}


def test_the_docstring_and_the_help_group_the_settings_alike():
    sections = r"(?s)What is checked:.*checks.*on a finding:.*tolerate.*turn off:.*samples.*Troubleshooting:.*kernel"
    assert re.search(sections, gpuguard.install.__doc__)
    assert re.search(sections, cli("run", "--help").stdout)


def test_a_decorated_static_method_stays_one():
    class Model:
        @gpuguard.guard()
        @staticmethod
        def state_of(group):
            return gpuguard.status().groups[group]

    assert Model().state_of("gather") == Model.state_of("gather") == "checked"
