"""Says where a NaN or an infinity in the loss began.

`nan_guard` looks at each loss as `backward()` begins. Only after a bad one does anything else here run:
`origin_search` follows the bad values up the autograd graph, and `origin_finding` turns what it reached into a finding.
"""
