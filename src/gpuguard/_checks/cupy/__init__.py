"""The `cupy` group, which refuses an index that CuPy would wrap around in silence. Nothing here imports torch."""
