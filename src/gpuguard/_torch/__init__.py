"""Where gpuguard enters torch: kernels in the dispatcher, the engine's proxy, frames, and torch's private names."""
