"""The checks of torch's operators."""
