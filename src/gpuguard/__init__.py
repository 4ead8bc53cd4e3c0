"""Prevent common GPU training failures, or say exactly what went wrong.

    import gpuguard
    gpuguard.install()

PYTEST_DONT_REWRITE: pytest warns about a plugin's package that was imported before it started.
"""

from ._api import bind_context, check_targets, explain, findings, guard, install, status, uninstall
from ._datasets.audit import Audit, audit
from ._datasets.skip_bad import skip_bad
from ._errors import GuardWarning, NonFiniteError, OutOfRangeError
from ._explain.explanation import Explanation
from ._findings.finding import Finding
from ._status import Status

__version__ = "0.4.0"

__all__ = [
    "Audit",
    "Explanation",
    "Finding",
    "GuardWarning",
    "NonFiniteError",
    "OutOfRangeError",
    "Status",
    "audit",
    "bind_context",
    "check_targets",
    "explain",
    "findings",
    "guard",
    "install",
    "skip_bad",
    "status",
    "uninstall",
]
