"""`gpuguard selftest` verifies on this machine's GPUs what a simulator cannot. `selftest_cases` has the cases."""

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
from .._text import printable
from . import machine

_FAILED = 1
_NO_GPU = 2
_TIMEOUT_SECONDS = 120


def main(arguments: Sequence[str]) -> int:
    """Run every case, print the results, and return the exit status."""
    parser = argparse.ArgumentParser(
        prog="gpuguard selftest",
        description="Verify gpuguard on this machine's GPUs, and print a table for a bug report.",
        epilog=f"The exit status is 0 if all cases pass, {_FAILED} if one fails, and {_NO_GPU} if there is no GPU.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options = parser.parse_args(arguments)
    report = _run_all()
    report["passed"] = not report["error"] and all(case["passed"] for case in report["cases"])
    if options.json:
        print(json.dumps(report, indent=2))
    elif report["error"]:
        print(f"gpuguard selftest: {printable(report['error'])}. `gpuguard doctor` may say more.", file=sys.stderr)
    else:
        print(_format(report))
    if report["error"]:
        return _NO_GPU
    return 0 if report["passed"] else _FAILED


def _run_all() -> dict[str, Any]:
    """Run the cases, and return the report as `--json` prints it. Its `error` says why none could run."""
    driver = machine.driver_facts()
    report: dict[str, Any] = {
        **machine.own_versions(),
        "torch": None,
        "driver": driver.get("cuda"),
        "gpus": driver.get("gpus", []),
        "ptx_sha256": hashlib.sha256(PTX.read_bytes()).hexdigest(),
        "simulated": False,
        "cases": [],
        "error": None,
    }
    if not report["gpus"]:
        return report | {"error": f"there is no GPU to test ({driver.get('error', 'the NVIDIA driver finds none')})"}
    try:
        from . import selftest_cases  # This imports torch, but does not start CUDA, so forking stays safe.
    except Exception as error:
        return report | {"error": f"torch cannot use the GPU ({error})"}
    report["torch"] = selftest_cases.TORCH_VERSION
    report["simulated"] = selftest_cases.SIMULATED_GPU in report["gpus"]
    for name in selftest_cases.CASES:
        devices = range(len(report["gpus"])) if name == "kernel" else [0]  # Only the kernel depends on the card.
        report["cases"] += [_run_case(name, device) for device in devices]
    return report


def _run_case(name: str, device: int) -> dict[str, Any]:
    """Run one case in a process of its own, because it may kill the CUDA context, and return its result."""
    # A forked child need not import torch again.
    processes: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    receiver, sender = processes.Pipe(duplex=False)
    child = processes.Process(target=_run_in_child, args=(name, device, sender))
    started = time.monotonic()
    child.start()
    sender.close()
    try:
        passed, detail = receiver.recv() if receiver.poll(_TIMEOUT_SECONDS) else (False, "it hung")
    except (EOFError, OSError):
        child.join()
        passed = False
        detail = f"the process died with exit status {child.exitcode}"
    child.kill()
    child.join()
    seconds = round(time.monotonic() - started, 1)
    return {"case": name, "device": f"cuda:{device}", "passed": passed, "detail": detail, "seconds": seconds}


def _run_in_child(name: str, device: int, sender: Connection) -> None:
    """Run one case under known settings, and send whether it passed and a line of detail."""
    from .selftest_cases import CASES

    # Some cases cause a device-side assert on purpose, and CUDA prints a line for each thread that fails it.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    for variable in list(os.environ):
        if variable.startswith("GPUGUARD_"):
            del os.environ[variable]
    try:
        install(caches=False)
        detail = CASES[name](device)
        # If gpuguard's kernel fails, plain torch takes over the checks and would pass most cases. That is a failure.
        guards = status().guards.items()
        failures = [f"{guard_name}: {guard.reason}" for guard_name, guard in guards if guard.state == "failed"]
        sender.send((not failures, "; ".join(failures) or detail))
    except Exception as error:
        sender.send((False, f"{type(error).__name__}: {error}".splitlines()[0]))
    os._exit(0)  # With a dead context, Python's normal exit can crash.


def _format(report: dict[str, Any]) -> str:
    """Return the report as a table of versions and a table of results."""
    facts = [(name, report[name]) for name in ("gpuguard", "python", "torch", "ptx_sha256")]
    facts.append(("driver", f"for CUDA {report['driver']}"))
    facts += [(f"cuda:{index}", printable(name)) for index, name in enumerate(report["gpus"])]
    results = [("case", "device", "result", "detail")]
    for case in report["cases"]:
        first, *others = map(printable, case["detail"].splitlines() or [""])
        results.append((case["case"], case["device"], "pass" if case["passed"] else "FAIL", first))
        results += [("", "", "", line) for line in others]
    ending = f"It took {sum(case['seconds'] for case in report['cases']):.0f} s."
    if report["simulated"]:
        ending += " This GPU is simulated, so these times say nothing about a real one."
    return f"{table(facts)}\n\n{table(results)}\n\n{ending}"
