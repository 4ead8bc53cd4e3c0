"""gpuguard's reports as its releases worded them. People keep such logs, so nothing here may ever change."""

ROWS = """cross_entropy got target 38, but the input has 19 classes
  allowed  0..18, or ignore_index=255
  found    12 of 2,097,152 values are bad; the first is target[3, 4, 4]
  sample   dataset[137], masks/mask_0137.png
  where    train.py:88 in main
  hint     Few values are bad and 412 earlier batches were clean, so look at this sample first. If 38 is a real
           class, the head is too small."""

# 0.1.0 and 0.2.0
NOT_RUN = "The operation was not run."
CUDA_SURVIVED = "The operation was not run. CUDA is still usable."
LATE_AND_FATAL = "This is reported late: the operation ran, and its assert ends the CUDA context. Restart needed."

# 0.1.0
LATE_AND_SILENT = "This is reported late: the operation ran out of bounds, so its results cannot be trusted."

# 0.2.0
LATE = "This is reported late: the operation has run on this value, so its results cannot be trusted."
LATE_AND_SUSPECT = "This is reported late: the operation ran, and may be what ended the CUDA context. Restart needed."
LATE_AND_MENDED = (
    "This is reported late: the operation ran, and on a mended copy, but the CUDA context ended before backward "
    "did.\nSomething else probably used the same value. Restart needed."
)
AFTER_BACKWARD = (
    "The operation ran with a stand-in for each bad value. CUDA is still usable. The gradients hold that batch, so\n"
    "zero them. An optimizer that is fused into backward, and other ranks, may have stepped on it."
)
NO_BACKWARD_CAME = (
    "The operation ran with a stand-in for each bad value, and this is reported late. CUDA is still usable.\n"
    "Discard that batch's results, and zero any gradients that came from them."
)
NOT_TOLERATED = (
    "It was not tolerated, because tolerate needs an eager cross_entropy or nll_loss on plain CPU or CUDA tensors, "
    "outside\ntorch.compile, torch.func, dispatch modes and custom autograd functions, and torch 2.9 or later."
)
TOLERATED = (
    f"train.py:88: GuardWarning: gpuguard tolerated bad targets (3 of 10): {ROWS}\n"
    "The operation ran with these targets ignored, and training goes on."
)

#: What may follow the rows of a report that is raised or printed.
CLOSINGS = [
    NOT_RUN,
    CUDA_SURVIVED,
    LATE_AND_FATAL,
    LATE_AND_SILENT,
    LATE,
    LATE_AND_SUSPECT,
    LATE_AND_MENDED,
    AFTER_BACKWARD,
    NO_BACKWARD_CAME,
    NOT_TOLERATED,
    f"{CUDA_SURVIVED}\n{NOT_TOLERATED}",
    f"{AFTER_BACKWARD}\n{NOT_TOLERATED}\ngpuguard also found: {ROWS}\ngpuguard also found: {ROWS}",
]
