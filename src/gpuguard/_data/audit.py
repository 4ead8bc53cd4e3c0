"""The path by which every stored `Audit` names its bad samples."""

from .._datasets.bad_sample import BadSample

__all__ = ["BadSample"]
