"""Writes the notes for the errors that get through, with advice that fits this process."""
