"""The two places where gpuguard enters torch: kernels in the dispatcher, and a proxy for autograd's engine."""
