"""The former name of `files.has_unknown_order`."""

from .files import has_unknown_order as may_reorder

__all__ = ["may_reorder"]
