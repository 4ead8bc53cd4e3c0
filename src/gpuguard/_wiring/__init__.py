"""Says when each guard is wanted, builds it, and hands it the diagnosis that it may not import itself.

A guard's code is imported only when it is wanted, and a diagnosis only at the first finding.
"""
