"""The CUDA driver, and the guards that concern whole devices and contexts."""
