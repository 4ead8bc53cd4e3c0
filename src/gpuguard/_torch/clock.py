"""The one clock by which findings and batches are ordered: the number of backward passes. It imports no torch."""

#: How many backward passes have begun in this process, not counting those that another pass started. The engine's
#: proxy counts them.
backward_passes = 0
