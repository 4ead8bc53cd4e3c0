"""The fused CUDA kernel, which checks all of an operator's arrays in one launch. It takes pointers, not tensors."""
