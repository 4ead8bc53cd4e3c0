"""Calling back when the program imports a module."""

import importlib
import importlib.util
import sys
import zipfile

import pytest
import wrapt

from gpuguard._imports import when_imported


@pytest.fixture
def seen(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "guarded.py").write_text("whole = True")
    yield []
    sys.modules.pop("guarded", None)  # on Windows the tests share a process


def test_it_calls_back_once_and_leaves_no_trace_on_the_module(seen):
    when_imported("guarded", lambda module: seen.append(module.whole))
    wrapt.register_post_import_hook(lambda _: seen.append("theirs"), "guarded")
    assert importlib.util.find_spec("guarded").origin.endswith("guarded.py")
    assert seen == []
    module = importlib.reload(importlib.import_module("guarded"))
    assert seen == [True, "theirs"]
    assert type(module.__loader__) is type(module.__spec__.loader) is importlib.machinery.SourceFileLoader
    when_imported("guarded", seen.append)
    assert seen[2:] == [module]


def test_a_failed_import_leaves_it_waiting(seen, tmp_path):
    when_imported("flaky", seen.append)
    for text in (None, "raise ImportError"):
        text and (tmp_path / "flaky.py").write_text(text)
        importlib.invalidate_caches()
        with pytest.raises(ImportError):
            importlib.import_module("flaky")
    assert seen == []
    (tmp_path / "flaky.py").write_text("")
    assert [importlib.import_module("flaky")] == seen


def test_a_lazy_import_and_a_zipped_one(seen, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("zipped.py", "whole = True")
    sys.path.append(str(tmp_path / "all.zip"))
    for name in ("guarded", "zipped"):
        when_imported(name, lambda module: seen.append(module.__name__))
    spec = importlib.util.find_spec("guarded")
    spec.loader = importlib.util.LazyLoader(spec.loader)
    sys.modules["guarded"] = lazy = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(lazy)
    assert importlib.import_module("zipped").whole
    assert lazy.whole
    assert seen == ["zipped", "guarded"]


def test_asked_in_the_middle_of_the_import_it_waits_for_the_end(seen, tmp_path):
    sys.seen = seen
    (tmp_path / "early.py").write_text(
        "import sys, gpuguard\n"
        "gpuguard._imports.when_imported('early', lambda module: sys.seen.append(module.whole))\n"
        "whole = True"
    )
    importlib.import_module("early")
    assert seen == [True]
