"""A bad value as plain data, and the words for it."""
