"""The `cupy` group, which refuses an index that CuPy would wrap around in silence. Nothing here imports torch.

`guard` patches CuPy, `indices` finds a call's index arrays and their axes, and `search` looks for a bad value in them.
"""
