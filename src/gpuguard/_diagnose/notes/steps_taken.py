"""Keeps a note from advising what this process has already done.

The catalogue gives each of these steps a sentence of its own, and the rest of the advice must read well without it.
"""

import re
import sys
from collections.abc import Callable

from ..._explain.error_evidence import Evidence


def _rules_out_expandable_segments(evidence: Evidence) -> bool:
    """They may be on already. Windows lacks them, and on WSL they can fail."""
    options = evidence.variable("PYTORCH_CUDA_ALLOC_CONF") + evidence.variable("PYTORCH_ALLOC_CONF")
    return "expandable_segments:True" in options.replace(" ", "") or evidence.on_windows or evidence.on_wsl


def _cudnn_is_off(evidence: Evidence) -> bool:
    return bool(evidence.process) and not getattr(sys.modules.get("torch.backends.cudnn"), "enabled", True)


#: The words by which the catalogue advises a step, and the test of whether that would change nothing.
STEPS: dict[str, Callable[[Evidence], object]] = {
    "expandable_segments:True": _rules_out_expandable_segments,
    "cudnn.enabled = False": lambda evidence: evidence.is_without_torch or _cudnn_is_off(evidence),
    "Set CUDA_LAUNCH_BLOCKING=1": lambda evidence: evidence.launches_block,
    "NCCL_DEBUG=INFO": lambda evidence: evidence.variable("NCCL_DEBUG").upper() in ("WARN", "INFO", "TRACE"),
    "NCCL_SHM_DISABLE=1": lambda evidence: evidence.variable("NCCL_SHM_DISABLE") == "1",
    "PYTHONFAULTHANDLER=1": lambda evidence: evidence.variable("PYTHONFAULTHANDLER"),
    "a copy in FLASHINFER_CUBIN_DIR": lambda evidence: evidence.variable("FLASHINFER_CUBIN_DIR"),
    "out of LD_LIBRARY_PATH": lambda evidence: evidence.process and not evidence.variable("LD_LIBRARY_PATH"),
    "context=True": lambda evidence: evidence.is_without_torch or (evidence.settings and evidence.settings.context),
}


def without_steps_taken(advice: str, evidence: Evidence) -> str:
    taken = [words for words, is_taken in STEPS.items() if words in advice and is_taken(evidence)]
    sentences = re.split(r"(?<=\.) ", advice)
    return " ".join(sentence for sentence in sentences if not any(words in sentence for words in taken))
