"""Follows a NaN or an infinity up the autograd graph, to the operation in which it began."""
