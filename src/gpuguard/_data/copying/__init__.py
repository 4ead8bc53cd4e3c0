"""Copies the small fields of a batch or a sample into plain data, and leaves no mark on the original."""
