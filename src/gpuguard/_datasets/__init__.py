"""Everything about the user's data.

There are two halves. The recorder is on by default and only observes: `recording` follows the DataLoaders with the
help of `copying`, and after a finding `tracing` reads what it has kept. `audit` and `skip_bad` read a dataset because
the user has asked them to, through `judging`. Both halves name files through `sources`.
"""
