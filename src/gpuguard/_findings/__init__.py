"""Findings as plain data, and their text. Nothing here imports torch."""
