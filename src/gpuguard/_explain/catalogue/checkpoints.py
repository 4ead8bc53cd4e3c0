"""Checkpoints that could not be written, or were left unfinished."""

from .entry import Entry

_NOT_WRITTEN = Entry(
    "checkpoint not written",
    "pytorchstreamwriter failed writing file|unexpected pos",
    "A checkpoint could not be written to its end. Usually the disk or your quota is full, or a network file system "
    "has failed. The file that it left cannot be loaded.",
    "Check `df -h` and your quota for that folder, and keep fewer checkpoints. Resume from an earlier one. Save under "
    "another name and then rename, so that a failure cannot destroy the last good checkpoint.",
    must_match=r"pytorchstreamwriter|inline_container|unexpected pos \d+ vs \d",
)

ENTRIES = (
    _NOT_WRITTEN,
    _NOT_WRITTEN._replace(
        # Newer versions of torch give only the last of these, from the C++ stream that failed.
        phrases="no space left on device|disk quota exceeded|not enough space on the disk|file too large|"
        "iostream error",
        must_match=r"error while serializing|/torch/(serialization\.py|distributed/checkpoint/)",
        or_raised_in=True,
    ),
    Entry(
        "damaged checkpoint",
        "pytorchstreamreader failed reading zip archive",
        "The checkpoint is not whole. A full disk or a killed job cut it off, or it is still being written or copied.",
        "Compare its size with that of an earlier checkpoint, and resume from that one.",
    ),
)
