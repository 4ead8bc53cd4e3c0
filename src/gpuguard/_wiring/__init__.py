"""Joins the guards to each other, and to the diagnosis that they may not import themselves.

A guard's code is imported only when it is wanted, and a diagnosis only at the first finding.
"""
