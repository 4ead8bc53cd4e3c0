"""Deferred mode and `tolerate`, which both run an operator on a sanitized copy of its targets or ids.

In a sanitized copy, each bad value is replaced by `ignore_index`, or by row 0. `sanitizing_hook` makes it before
autograd saves the operator's inputs. In deferred mode one launch both checks and copies (`deferred_launch`), the check
stays `pending`, and `sanitizing_guard` raises its finding after backward. The `budget` says what is tolerated.
"""
