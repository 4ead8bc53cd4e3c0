"""Finds a sample's file, its id and the dataset's classes, without running any of the dataset's code."""
