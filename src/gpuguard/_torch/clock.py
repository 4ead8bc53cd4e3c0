"""The one clock by which findings and batches are ordered: the number of backward passes. It imports no torch."""

#: How many backward passes have begun in this process. The engine's proxy counts them. It leaves out a pass that
#: another one started, and those that torch runs only to trace a function or to learn its shapes.
backward_passes = 0
#: Whether the proxy is in place. Without it the clock stands still, and a finding has no step.
is_running = False
