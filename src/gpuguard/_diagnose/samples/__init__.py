"""Reads the record after a finding, to trace a value back to its batch and its sample. `lookup` is the way in."""
