"""The sentences that close a message: what became of the operation, and whether CUDA can still be used.

Each line must begin as `_explain.markers.CLOSING_LINE_STARTS` says, or continue an unfinished sentence, so that
`gpuguard explain` can tell where a message ends.
"""

from .._explain.markers import RESTART_NEEDED

# The check synced, and raised at the call.
NOT_RUN = "The operation was not run."
NOT_RUN_ON_GPU = f"{NOT_RUN} CUDA is still usable."

# The check only recorded the value, and torch's kernel ran on it.
_RECORDED = "This is reported late: the operation ran on this value"
RECORDED = f"{_RECORDED}, so its results cannot be trusted."
RECORDED_AND_FATAL = f"{_RECORDED}. Its device-side assert ends the CUDA context. {RESTART_NEEDED}."
RECORDED_AND_SUSPECT = f"{_RECORDED}, which may be what ended the CUDA context. {RESTART_NEEDED}."

# The operator ran on a sanitized copy.
_REPLACED = "The operation ran with each bad value replaced"
AFTER_BACKWARD = (
    f"{_REPLACED}. CUDA is still usable. The gradients include that batch, so\n"
    "zero them. An optimizer that is fused into backward, and other ranks, may have stepped on it."
)
WITHOUT_BACKWARD = (
    f"{_REPLACED}. It is reported late, since no backward() came. CUDA is still usable.\n"
    "Discard that batch's results, and zero any gradients that came from them."
)
STILL_PENDING = (
    f"{_REPLACED}. CUDA is still usable.\nDiscard that batch's results. If backward() follows, it reports this again."
)
REPLACED_BUT_FATAL = (
    "gpuguard replaced this value for this operation, but CUDA failed before backward finished.\n"
    f"Other code, such as a metric, probably used the original. {RESTART_NEEDED}.\n"
    "Other code is safe only if the sample is corrected, or kept out of the batch with gpuguard.skip_bad."
)
TOLERATED = "The operation ran with these targets ignored. Other code, such as a metric, still gets the originals."

# `tolerate` is set, and the error is raised all the same.
NOT_TOLERATED = "It was not tolerated, because {}."
BECAUSE_IT_IS_AN_ID = "any replacement for an id would train a real row of the table"
BECAUSE_NO_IGNORE_INDEX = "only the class targets of cross_entropy and nll_loss can be ignored"
BECAUSE_LIMIT_REACHED = "the limit of tolerate={} is used up"
BECAUSE_NO_TARGET_LEFT = "no valid target is left, so the mean loss would be NaN"
BECAUSE_NO_GRAD = "gradients are off here, as under no_grad, so a metric would change in silence"
BECAUSE_NOT_EAGER = (
    "tolerate needs an eager cross_entropy or nll_loss on plain CPU or CUDA tensors, outside\n"
    "torch.compile, CUDA graphs, torch.func, dispatch modes and custom autograd functions, and torch 2.9 or later"
)
