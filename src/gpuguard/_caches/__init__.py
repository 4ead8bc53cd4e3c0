"""The JIT caches: where each library keeps its own, and where it goes when that cannot work."""
