"""The words by which gpuguard recognises its own messages in a log. The code that writes them shares these."""

#: The start of every note, and of every report that is printed and not raised.
PREFIX = "gpuguard: "
#: The start of a note that says which samples a DataLoader was reading.
SAW = "gpuguard saw "
#: In the headline of the message that adds the line to the report of a NaN before it.
LATER_PASS = "later forward pass"
#: The start of the summary at exit, whose indented lines only repeat earlier reports.
SUMMARY = "gpuguard's summary of "
#: A report says this if, and only if, the CUDA context is lost.
RESTART_NEEDED = "Restart needed"
#: Introduces a further report within the same error.
ALSO_FOUND = "gpuguard also found: "
#: How the sentences below a report's rows begin. A line that begins otherwise ends the report.
CLOSING_LINE_STARTS = (
    "The operation ran",
    "The operation was",
    "This is reported",
    "Other code",
    "Discard that batch",
    "It was not tolerated",
    "gpuguard ",
    RESTART_NEEDED,
)
