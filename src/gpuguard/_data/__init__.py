"""Stored audits name a class in this package, so it must stay where it is."""
