"""`audit` and `skip_bad`, which read a dataset because the user has asked them to.

Both decide what is bad in `judge`. An audit reads through `scan`. `skip_bad` has a file for each of its three results:
`refilling`, `streams` and `good_samples`. `account` keeps the dataset's one count, which `channel` keeps equal in all
workers, and `limits` says when the job stops.
"""
