"""`gpuguard selftest`: verifies on this machine's GPUs what a simulator cannot."""

import argparse
import hashlib
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

from .. import install, status
from .._kernel.launcher import PTX
from .._status import table
from . import machine

_FAILED, _NO_GPU = 1, 2
_PATIENCE_SECONDS = 120


def _child(name: str, device: int, answer: Connection) -> None:
    from .selftest_cases import CASES

    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # asserts are expected, and print a line a thread
    for variable in [variable for variable in os.environ if variable.startswith("GPUGUARD_")]:
        del os.environ[variable]
    try:
        case = CASES[name]
        install(checks="all", mode=case.mode, caches=False)
        detail = case.run(device)
        # Plain torch would pass most cases in the kernel's place.
        failures = [f"{name}: {guard.reason}" for name, guard in status().guards.items() if guard.state == "failed"]
        answer.send((not failures, "; ".join(failures) or detail))
    except Exception as error:
        answer.send((False, f"{type(error).__name__}: {error}".splitlines()[0]))
    os._exit(0)  # a dead context can crash an orderly exit


def _run(name: str, device: int) -> dict[str, Any]:
    """In a process of its own, since any case may kill the context. A fork saves importing torch again."""
    processes: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    ours, theirs = processes.Pipe(duplex=False)
    started, child = time.monotonic(), processes.Process(target=_child, args=(name, device, theirs))
    child.start()
    theirs.close()
    try:
        passed, detail = ours.recv() if ours.poll(_PATIENCE_SECONDS) else (False, "it hung")
    except (EOFError, OSError):
        child.join()
        passed, detail = False, f"the process died with exit status {child.exitcode}"
    child.kill()
    child.join()
    seconds = round(time.monotonic() - started, 1)
    return {"case": name, "device": f"cuda:{device}", "passed": passed, "detail": detail, "seconds": seconds}


def _report() -> dict[str, Any]:
    driver = machine.driver_facts()
    report: dict[str, Any] = {
        **machine.own_versions(),
        "torch": None,
        "driver": driver.get("cuda"),
        "gpus": driver.get("gpus", []),
        "ptx_sha256": hashlib.sha256(PTX.read_bytes()).hexdigest(),
        "cases": [],
        "error": None,
    }
    if not report["gpus"]:
        return report | {"error": f"there is no GPU to test ({driver.get('error', 'the NVIDIA driver finds none')})"}
    try:
        from . import selftest_cases
    except Exception as error:
        return report | {"error": f"torch cannot use the GPU ({error})"}
    report["torch"] = selftest_cases.TORCH_VERSION
    for name, case in selftest_cases.CASES.items():
        report["cases"] += [_run(name, device) for device in range(len(report["gpus"]) if case.every_device else 1)]
    return report


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="gpuguard selftest",
        description="Verify gpuguard on this machine's GPUs, and print a table for a bug report.",
        epilog=f"Exit status: 0 if all cases pass, {_FAILED} if one fails, {_NO_GPU} if there is no GPU.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    as_json = parser.parse_args(arguments).json
    report = _report()
    report["passed"] = not report["error"] and all(case["passed"] for case in report["cases"])
    if as_json:
        print(json.dumps(report, indent=2))
    elif report["error"]:
        print(f"gpuguard selftest: {report['error']}. `gpuguard doctor` may say more.", file=sys.stderr)
    else:
        facts = [(name, report[name]) for name in ("gpuguard", "python", "torch", "ptx_sha256")]
        facts += [("driver", f"for CUDA {report['driver']}")]
        facts += [(f"cuda:{index}", name) for index, name in enumerate(report["gpus"])]
        rows = [(c["case"], c["device"], "pass" if c["passed"] else "FAIL", c["detail"]) for c in report["cases"]]
        print(table(facts), table([("case", "device", "result", "detail"), *rows]), sep="\n\n")
    return _NO_GPU if report["error"] else 0 if report["passed"] else _FAILED
