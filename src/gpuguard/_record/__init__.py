"""Follows each DataLoader, and keeps a bounded record of the batches that it delivers."""
