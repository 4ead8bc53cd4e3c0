"""What users may rely on. A release adds to these lists, and nothing leaves them.

The fallback caches' locations are released too: caches/test_fallback.py holds them.
"""

import inspect
import json
import pickle

import pytest
from helpers import cli

import gpuguard
from gpuguard import _settings

SIGNATURES = {
    "install": "(**settings)",
    "uninstall": "()",
    "status": "()",
    "explain": "(error_or_text)",
    "bind_context": "(device)",
    "check_targets": "(targets, num_classes, *, ignore_index=-100, name=None)",
    "audit": "(dataset, num_classes, *, key=None, ignore_index=-100, num_workers=0)",
}
CLASSES = "Audit Explanation GuardWarning OutOfRangeError Status guard".split()
#: Each is an argument, a variable and an option. The default, and another value.
SETTINGS = {
    "checks": (("losses", "embeddings"), "losses,embeddings,sampling,indexing,gather"),
    "mode": ("strict", "record"),
    "compiled": (False, "1"),
    "kernel": ("fused", "torch"),
    "caches": (_settings.CACHES, "torch_kernels,inductor,triton,torch_extensions,cupy,cuda_driver,temp"),
    "cache_dir": (None, "folder"),
    "context": (True, "0"),
    "explain": (True, "0"),
    "launch_blocking": (False, "1"),
    "watch": (("sampling", "gather"), "all"),
    "tolerate": (0, "3"),
    "samples": (True, "0"),
}
GUARDS = "launch_blocking caches cupy checks kernel compiled context explain mending watch samples".split()
CACHES = """torch_kernels inductor inductor_headers triton torch_extensions cupy cuda_driver temp
    numba flashinfer vllm warp tilelang cupy_callbacks""".split()
DOCTOR = "gpuguard python torch cupy watchdog driver caches problems notes triton shared_memory".split()

# As 0.1.0 wrote them.
FIELDS = (
    b"Vop\nVembedding\nsVvalue\nI7\nsVposition\n(I1\ntsVcount\nI1\n"
    b"sVfilename\nVtrain.py\nsVlineno\nI3\nsVhint\nVLook.\n"
)
PICKLES = {
    False: b"cgpuguard\nOutOfRangeError\n(Vgot 7\ntR(d" + FIELDS + b"sb.",
    True: b"cgpuguard._errors\nerror_class\n(I01\ntR(Vgot 7\ntR(d" + FIELDS + b"sb.",
}


def test_names_and_signatures():
    assert set(gpuguard.__all__) == {*SIGNATURES, *CLASSES}
    for name, expected in SIGNATURES.items():
        parameters = inspect.signature(getattr(gpuguard, name)).parameters.values()
        assert str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters])) == expected
    assert gpuguard.Explanation._fields == ("name", "fatal", "cause", "advice")
    assert issubclass(gpuguard.OutOfRangeError, RuntimeError) and issubclass(gpuguard.GuardWarning, UserWarning)


def test_settings_variables_and_options(monkeypatch):
    options = cli("run", "--help").stdout
    assert SETTINGS.keys() == _settings.FIELDS.keys() == _settings.Arguments.__annotations__.keys()
    for name, (default, other) in SETTINGS.items():
        monkeypatch.setenv(f"GPUGUARD_{name.upper()}", other)
        assert getattr(_settings.Settings(), name) == default
        assert _settings.from_variables([name]) == _settings.from_arguments({name: other}) != {name: default}
        assert f"--{name.replace('_', '-')}" in options
        assert f"    {name}: " in gpuguard.install.__doc__


def test_the_names_in_status_and_doctor():
    status = gpuguard.status()
    assert (set(status.guards), set(status.caches)) == (set(GUARDS), set(CACHES))
    assert set(json.loads(cli("doctor", "--json", status=None).stdout)) == set(DOCTOR)


@pytest.mark.parametrize("is_index_error", PICKLES)
def test_a_stored_error_opens_whole(is_index_error):
    error = pickle.loads(PICKLES[is_index_error])
    assert (str(error), isinstance(error, IndexError)) == ("got 7", is_index_error)
    assert isinstance(error, gpuguard.OutOfRangeError)
    assert vars(error) == {
        "op": "embedding",
        "value": 7,
        "position": (1,),
        "count": 1,
        "filename": "train.py",
        "lineno": 3,
        "hint": "Look.",
        **dict.fromkeys(["sample", "source", "caller"]),
    }
