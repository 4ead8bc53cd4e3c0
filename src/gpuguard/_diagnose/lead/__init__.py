"""What was unusual about the latest batches, for a failure that names no value."""
