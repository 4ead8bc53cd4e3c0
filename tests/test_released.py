"""What users may rely on. A release adds to these lists, and nothing leaves them.

The fallback caches' locations are released too: caches/test_fallback.py holds them.
"""

import base64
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
    "findings": "()",
    "explain": "(error_or_text)",
    "bind_context": "(device)",
    "check_targets": "(targets, num_classes, *, ignore_index=-100, name=None)",
    "audit": "(dataset, num_classes=None, *, key=None, ignore_index=-100, num_workers=0, process_group=None)",
    "skip_bad": (
        "(dataset, num_classes=None, *, training=None, key=None, ignore_index=-100, allow_nan=False, limit=0.01, "
        "num_workers=0, process_group=None)"
    ),
}
CLASSES = "Audit Explanation Finding GuardWarning NonFiniteError OutOfRangeError Status guard".split()
REPAIRED = """cuda_driver cupy flashinfer inductor numba temp tilelang torch_extensions torch_kernels triton vllm
    warp""".split()
#: Each is an argument, a variable and an option. The default, and another value.
SETTINGS = {
    "checks": (("losses", "embeddings"), "losses,embeddings,sampling,indexing,gather"),
    "mode": ("strict", "record"),
    "compiled": (False, "1"),
    "kernel": ("fused", "torch"),
    "caches": (
        tuple(REPAIRED),
        "torch_kernels,inductor,triton,torch_extensions,cupy,cuda_driver,temp",
    ),
    "cache_dir": (None, "folder"),
    "context": (True, "0"),
    "explain": (True, "0"),
    "launch_blocking": (False, "1"),
    "watch": (("sampling", "gather"), "all"),
    "tolerate": (0, "3"),
    "samples": (True, "0"),
    "nan": ("warn", "raise"),
    "report": (None, "folder"),
}
GUARDS = """launch_blocking caches cupy checks kernel compiled context explain mending watch samples nan
    cupy_indexing indexing""".split()
CACHES = """torch_kernels inductor inductor_headers triton torch_extensions cupy cuda_driver temp
    numba flashinfer vllm warp tilelang cupy_callbacks flashinfer_cubins""".split()
DOCTOR = "gpuguard python torch cupy watchdog driver caches problems notes triton shared_memory cuda_toolkits".split()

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


#: As 0.2.0 pickled them, in base64.
STORED = {
    "error": """
        gASVNwMAAAAAAACMEGdwdWd1YXJkLl9lcnJvcnOUjAtlcnJvcl9jbGFzc5STlIiFlFKUWMMBAABjcm9zc19lbnRyb3B5IGdvdCB0YXJnZXQg
        NywgYnV0IHRoZSBpbnB1dCBoYXMgMyBjbGFzc2VzCiAgYWxsb3dlZCAgMC4uMiwgb3IgaWdub3JlX2luZGV4PS0xMDAKICBmb3VuZCAgICAx
        IG9mIDIgdmFsdWVzIGlzIGJhZDogdGFyZ2V0WzFdCiAgc2FtcGxlICAgZGF0YXNldFszXSwgcm93cy8zLm5weQogIHRlbnNvcnMgIGlucHV0
        IGZsb2F0MzIgWzIsIDNdLCB0YXJnZXQgaW50NjQgWzJdLCBjcHUKICB3aGVyZSAgICB0cmFpbi5weToxIGluIDxtb2R1bGU+CiAgaGludCAg
        ICAgRmV3IHZhbHVlcyBhcmUgYmFkLCBzbyBsb29rIGF0IHRoaXMgcG9zaXRpb24gZmlyc3Q6IGl0IG1heSBiZSBhIG1pc3R5cGVkIGFubm90
        YXRpb24uIElmIDcgaXMgYSByZWFsIGNsYXNzLCB0aGUKICAgICAgICAgICBoZWFkIGlzIHRvbyBzbWFsbC4gZ3B1Z3VhcmQuYXVkaXQoZGF0
        YXNldCwgMykgdGVsbHMgd2hpY2gulIWUUpR9lCiMAm9wlIwNY3Jvc3NfZW50cm9weZSMBXZhbHVllEsHjAhwb3NpdGlvbpRLAYWUjAVjb3Vu
        dJRLAYwIZmlsZW5hbWWUjAh0cmFpbi5weZSMBmxpbmVub5RLAYwEaGludJSMqUZldyB2YWx1ZXMgYXJlIGJhZCwgc28gbG9vayBhdCB0aGlz
        IHBvc2l0aW9uIGZpcnN0OiBpdCBtYXkgYmUgYSBtaXN0eXBlZCBhbm5vdGF0aW9uLiBJZiA3IGlzIGEgcmVhbCBjbGFzcywgdGhlIGhlYWQg
        aXMgdG9vIHNtYWxsLiBncHVndWFyZC5hdWRpdChkYXRhc2V0LCAzKSB0ZWxscyB3aGljaC6UjAZzYW1wbGWUSwOMBnNvdXJjZZSMCnJvd3Mv
        My5ucHmUjAZjYWxsZXKUaBBLAYaUdWIu
    """,
    "audit": """
        gASV5wAAAAAAAACMCGdwdWd1YXJklIwFQXVkaXSUk5QpgZR9lCiMA2JhZJRdlCiMFGdwdWd1YXJkLl9kYXRhLmF1ZGl0lIwJQmFkU2FtcGxl
        lJOUKYGUXZQoSwGMC21hc2tzLzEucG5nlEsmSwFLAIaUSwFOZWJoCSmBlF2UKEsDjAttYXNrcy8zLnBuZ5ROTk6MEk9TRXJyb3I6IHRydW5j
        YXRlZJRlYmWMBmNvdW50c5R9lChLAEsESwFLBEsCSwNLJksBS/9LBHWMBV9zaXpllEsFjAhfY2xhc3Nlc5RLA4wIX2lnbm9yZWSUS/91Yi4=
    """,
    "status": """
        gASVZgYAAAAAAACMCGdwdWd1YXJklIwGU3RhdHVzlJOUKYGUfZQojAZndWFyZHOUfZQojA9sYXVuY2hfYmxvY2tpbmeUjA9ncHVndWFyZC5f
        Z3VhcmSUjAtHdWFyZFN0YXR1c5STlCmBlH2UKIwFc3RhdGWUjANvZmaUjAZyZWFzb26UjBVsYXVuY2hfYmxvY2tpbmc9RmFsc2WUdWKMBmNh
        Y2hlc5RoCimBlH2UKGgNjAZhY3RpdmWUaA+MFG5vIGNhY2hlIGhhZCB0byBtb3ZllHVijARjdXB5lGgKKYGUfZQoaA2MB3dhaXRpbmeUaA+M
        GmN1cHkgaGFzIG5vdCBiZWVuIGltcG9ydGVklHVijAZjaGVja3OUaAopgZR9lChoDWgUaA+MH2xvc3NlcywgZW1iZWRkaW5nczsgc3RyaWN0
        IG1vZGWUdWKMB21lbmRpbmeUaAopgZR9lChoDWgOaA+MIG5vdGhpbmcgaXMgZGVmZXJyZWQgb3IgdG9sZXJhdGVklHVijAV3YXRjaJRoCimB
        lH2UKGgNaBloD4wUQ1VEQSBoYXMgbm90IHN0YXJ0ZWSUdWKMBmtlcm5lbJRoCimBlH2UKGgNaBloD4wfbm8gQ1VEQSB0ZW5zb3IgaGFzIGJl
        ZW4gY2hlY2tlZJR1YowIY29tcGlsZWSUaAopgZR9lChoDWgOaA+MM2NvbXBpbGVkIGNvZGUgaXMgdW5jaGVja2VkOyBjb21waWxlZD1UcnVl
        IGNoZWNrcyBpdJR1YowHc2FtcGxlc5RoCimBlH2UKGgNaBRoD4w6dHJhY2VzIGEgYmFkIHZhbHVlIHRvIGl0cyBzYW1wbGUgaW4gYSBEYXRh
        TG9hZGVyJ3MgZGF0YXNldJR1YowHY29udGV4dJRoCimBlH2UKGgNaBloD4wrZm9yIHRoZSBmaXJzdCBiYWNrd2FyZCBhZnRlciBjdWRhOjAg
        aXMgdXNlZJR1YowHZXhwbGFpbpRoCimBlH2UKGgNaBRoD4wtQ1VEQSBlcnJvcnMgdGhhdCBnZXQgdGhyb3VnaCBhcmUgZ2l2ZW4gYSBub3Rl
        lHVidYwGY2FjaGVzlH2UKIwLY3VkYV9kcml2ZXKUaAiMC0NhY2hlU3RhdHVzlJOUKYGUfZQoaA2MAm9rlIwEcGF0aJSMGi90bXAvdXNlci8u
        bnYvQ29tcHV0ZUNhY2hllGgPjACUdWKMBGN1cHmUaD8pgZR9lChoDWhCaEOMHC90bXAvdXNlci8uY3VweS9rZXJuZWxfY2FjaGWUaA9oRXVi
        jApmbGFzaGluZmVylGg/KYGUfZQoaA2MBnVudXNlZJRoQ05oD4whbm90aGluZyB0aGF0IGlzIGluc3RhbGxlZCB1c2VzIGl0lHVijAhpbmR1
        Y3RvcpRoPymBlH2UKGgNaEJoQ4wXL3RtcC90b3JjaGluZHVjdG9yX3Jvb3SUaA9oRXVijBBpbmR1Y3Rvcl9oZWFkZXJzlGg/KYGUfZQoaA1o
        QmhDjCsvdG1wL3RvcmNoaW5kdWN0b3Jfcm9vdC9wcmVjb21waWxlZF9oZWFkZXJzlGgPaEV1YowFbnVtYmGUaD8pgZR9lChoDWhCaEOMFi90
        bXAvdXNlci8uY2FjaGUvbnVtYmGUaA9oRXVijAh0aWxlbGFuZ5RoPymBlH2UKGgNaE1oQ05oD2hOdWKMEHRvcmNoX2V4dGVuc2lvbnOUaD8p
        gZR9lChoDWhCaEOMLS90bXAvdXNlci8uY2FjaGUvdG9yY2hfZXh0ZW5zaW9ucy9weTMxMV9jdTEzMJRoD2hFdWKMDXRvcmNoX2tlcm5lbHOU
        aD8pgZR9lChoDWhCaEOMHi90bXAvdXNlci8uY2FjaGUvdG9yY2gva2VybmVsc5RoD2hFdWKMBnRyaXRvbpRoPymBlH2UKGgNaEJoQ4wXL3Rt
        cC91c2VyLy50cml0b24vY2FjaGWUaA9oRXVijAR2bGxtlGg/KYGUfZQoaA1oTWhDTmgPaE51YowEd2FycJRoPymBlH2UKGgNaE1oQ05oD2hO
        dWKMDmN1cHlfY2FsbGJhY2tzlGg/KYGUfZQoaA1oQmhDjB4vdG1wL3VzZXIvLmN1cHkvY2FsbGJhY2tfY2FjaGWUaA9oRXVijAR0ZW1wlGg/
        KYGUfZQoaA1oQmhDjAQvdG1wlGgPaEV1YnV1Yi4=
    """,
}


def stored(name):
    return pickle.loads(base64.b64decode(STORED[name]))


def test_a_stored_error_keeps_its_sample():
    error = stored("error")
    assert isinstance(error, gpuguard.OutOfRangeError) and isinstance(error, IndexError)
    assert "\n  sample   dataset[3], rows/3.npy\n" in str(error)
    assert error.hint.startswith("Few values are bad")
    assert vars(error) | {"hint": None} == {
        "op": "cross_entropy",
        "value": 7,
        "position": (1,),
        "count": 1,
        "filename": "train.py",
        "lineno": 1,
        "hint": None,
        "sample": 3,
        "source": "rows/3.npy",
        "caller": ("train.py", 1),
    }


def test_a_stored_audit_opens_whole():
    report = stored("audit")
    assert isinstance(report, gpuguard.Audit) and report.counts == {0: 4, 1: 4, 2: 3, 38: 1, 255: 4}
    assert [(bad.sample, bad.source, bad.value, bad.position, bad.count, bad.error) for bad in report.bad] == [
        (1, "masks/1.png", 38, (1, 0), 1, None),
        (3, "masks/3.png", None, None, None, "OSError: truncated"),
    ]
    assert (report.good, report.non_finite) == ([0, 2, 4], [])
    assert str(report).splitlines()[:7] == [
        "2 of 5 samples are bad",
        "  allowed       0..2, or ignore_index=255",
        "  in range      0: 4  1: 4  2: 3",
        "  ignored       255: 4",
        "  out of range  38: 1",
        "  bad samples   dataset[1], masks/1.png: label 38 at [1, 0]",
        "                dataset[3], masks/3.png: OSError: truncated",
    ]


def test_a_stored_status_opens_whole():
    status = stored("status")
    assert isinstance(status, gpuguard.Status) and (len(status.guards), len(status.caches)) == (11, 14)
    checks, cache = status.guards["checks"], status.caches["triton"]
    assert (checks.state, checks.reason) == ("active", "losses, embeddings; strict mode")
    assert (cache.state, cache.path, cache.reason) == ("ok", "/tmp/user/.triton/cache", "")
    assert "checks           active   losses, embeddings; strict mode" in str(status).splitlines()
