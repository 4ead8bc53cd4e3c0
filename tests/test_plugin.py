"""The pytest plugin, in pytest runs of its own."""

import pytest
from helpers import needs

PRELUDE = """
import sys, pytest, gpuguard
from gpuguard._session import session
def settings(*names):
    return session.settings and tuple(getattr(session.settings, name) for name in names)
ALL = ("losses", "embeddings", "sampling", "gather", "indexing", "cupy")
"""


@pytest.fixture
def session(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # the machine's other plugins may warn

    def run(source, *options):
        pytester.makepyfile(test_it=PRELUDE + "\n".join(line.removeprefix(" " * 8) for line in source.splitlines()))
        plugins = ["-pgpuguard", "-pno:cacheprovider", *["-pxdist"] * ("-n1" in options)]
        return pytester.runpytest_subprocess("-W", "error", *plugins, "-rs", *options)

    return run


def test_unasked_it_does_nothing_and_imports_no_torch(session):
    source = """
        def test_a():
            assert settings() is None and "torch" not in sys.modules
    """
    session(source).assert_outcomes(passed=1)


def test_the_fixture_and_the_marker_cover_their_own_test(session):
    source = """
        def test_fixture(gpuguard_checks):
            assert settings("checks", "mode") == (ALL, "strict")
        @pytest.fixture
        def seen_in_setup():
            return settings("mode")
        @pytest.mark.gpuguard(mode="record")
        def test_marker(seen_in_setup):
            assert seen_in_setup == ("record",)
        @pytest.mark.gpuguard(mode="record")
        def test_both(gpuguard_checks):
            assert settings("mode") == ("record",)
        @pytest.mark.parametrize("on", [False, pytest.param(True, marks=pytest.mark.gpuguard), False])
        def test_parameter(on):
            assert bool(settings("mode")) == on
        import unittest
        @pytest.mark.gpuguard
        class TestOld(unittest.TestCase):
            def test_unittest(self):
                assert settings("checks") == (ALL,)
    """
    session(source, "--strict-markers").assert_outcomes(passed=7)


@pytest.mark.parametrize("options", [["--gpuguard"], ["-o", "gpuguard=true"]])
def test_the_most_specific_wins(session, options):
    source = """
        def test_run():
            assert settings("checks", "mode") == (ALL, "strict")
        @pytest.mark.gpuguard(mode="record", checks="losses")
        class TestClass:
            def test_class(self):
                assert settings("checks", "mode") == (("losses",), "record")
            @pytest.mark.gpuguard(checks=())
            def test_function(self):
                assert settings("checks", "mode") == ((), "record")
    """
    session(source, *options).assert_outcomes(passed=3)


def test_an_install_in_conftest_is_kept(session, pytester):
    pytester.makeconftest("import gpuguard; gpuguard.install(mode='record', kernel='torch')")
    source = """
        def test_a(gpuguard_checks):
            assert settings("mode", "kernel") == ("strict", "torch")
        def test_b():
            assert settings("mode", "kernel") == ("record", "torch")
    """
    session(source).assert_outcomes(passed=2)


def test_a_bad_marker_is_an_error_of_that_test(session):
    result = session("@pytest.mark.gpuguard(mode='fast')\ndef test_a(): pass\ndef test_b(): pass")
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["*'strict' or 'record'*"])


def test_a_failure_gets_its_note(session):
    result = session("def test_a(gpuguard_checks): raise RuntimeError('CUDA error: invalid device ordinal')")
    result.stdout.fnmatch_lines(["E *gpuguard: no such device"])


KILLER = """
        import torch
        def test_before():
            assert torch.ones(1, device="cuda").item()
        @pytest.mark.gpuguard({})
        def test_killer():
            torch.zeros(2, device="cuda")[torch.tensor([5], device="cuda")]  # passes, since the error is late
        def test_after():
            assert torch.ones(1, device="cuda").item()
        def test_cpu():
            pass
        def test_unrelated():
            assert 1 == 2
"""


@pytest.mark.gpu
def test_without_the_plugin_an_innocent_test_takes_the_blame(session):
    result = session(KILLER.replace("@pytest.mark.gpuguard({})", ""), "-v")
    result.stdout.fnmatch_lines(["*test_killer PASSED*", "*test_after FAILED*"])


@needs("xdist")
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("settings", "options", "words"),
    [("checks=()", ["--gpuguard"], 'watch="all"'), ("mode='record'", ["-n1"], "index got index 5")],
)
def test_the_test_that_kills_the_context_is_blamed_and_later_ones_are_skipped(session, settings, options, words):
    result = session(KILLER.format(settings), *options)
    result.assert_outcomes(passed=2, failed=2, skipped=1)
    result.stdout.fnmatch_lines(["*_ test_killer _*", "*This test killed the CUDA context*", "SKIP*by *test_killer"])
    assert words in " ".join(result.stdout.str().replace("\nE ", " ").split())


def test_pytest_does_not_parse_the_modules_that_gpuguard_imports_late(session):
    source = """
def test_a(pytestconfig):
    from gpuguard._findings import summary
    assert summary.__loader__ is not pytestconfig.pluginmanager.rewrite_hook
"""
    session(source).assert_outcomes(passed=1)
