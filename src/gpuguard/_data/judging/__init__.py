"""Reads a dataset's samples and judges them, for `audit` and `skip_bad`. Nothing else in gpuguard reads a dataset."""
