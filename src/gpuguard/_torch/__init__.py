"""Everything that imports torch. Loaded only after the user has imported it."""
