"""Explains a failure with all that is known: the catalogue's words, this process's facts and the call to paste."""

import dataclasses
import io
from collections.abc import Sequence

from ..._explain import exceptions, log_files
from ..._explain.error_evidence import Process
from ..._explain.explanation import Explanation
from ..._explain.failure import Failure
from ..._explain.failure_list import first_explainable
from ..._explain.render import render
from .install_call import rerun_advice


def explain_failure(failure: Failure, process: Process | None = None, others: Sequence[Failure] = ()) -> Explanation:
    """Explain a failure. Pass this process only if it raised the error."""
    evidence = dataclasses.replace(failure.evidence, process=process)
    advice = rerun_advice(failure.entry, evidence)
    return render(dataclasses.replace(failure, evidence=evidence), advice, others)


def explain_error_or_log(error_or_text: object, process: Process) -> Explanation | None:
    """Do the work of `gpuguard.explain`. A log may come from any process, so this one is not used for it."""
    if isinstance(error_or_text, BaseException):
        failure = exceptions.find_failure(error_or_text)
        return explain_failure(failure, process) if failure else None
    if isinstance(error_or_text, str):
        failures = log_files.read_text(iter([error_or_text.removeprefix("\ufeff")]))
    elif isinstance(error_or_text, bytes):
        failures, _ = log_files.read_file(io.BufferedReader(io.BytesIO(error_or_text)))
    else:
        raise TypeError(f"explain takes an exception or a log's text, not {type(error_or_text).__name__}.")
    failure = first_explainable(failures)
    others = [other for other in failures if other is not failure]
    return explain_failure(failure, others=others) if failure else None
