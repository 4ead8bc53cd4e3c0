"""Says why an operation failed, and what to do about it. The first row that fits is the one that is shown."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..._nan.finiteness import Level, is_plain
from ..._nan.graph_nodes import Node, dtype_of, op_name
from ..._nan.op_kinds import dropped_nodes, has_unsaved_constant, is_mean_of_no_targets
from ..._nan.saved_tensors import saved_option
from .origin import Origin

_LOGS = ("log", "log2", "log10")


class Facts:
    """What the rows may ask about an origin."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.operands = origin.operands
        self.node = origin.suspects[0]
        self.op = op_name(self.node) if len(set(map(op_name, origin.suspects))) == 1 else ""
        self.is_nan = origin.level is Level.NAN
        self.is_first_bad = origin.suspects == [origin.first_bad]

    def has_zero(self, operand: str) -> bool:
        tensor = self.operands.get(operand)
        return tensor is not None and is_plain(tensor) and not tensor.all()

    def is_empty(self) -> bool:
        operand = self.operands.get("self")
        return saved_option(self.node, "self_sym_numel") == 0 or (operand is not None and operand.numel() == 0)

    def feeds_softmax(self) -> bool:
        """Return True if a mask was the last thing that we could not see before a softmax gave NaN."""
        last = self.origin.first_bad if self.is_nan else self.origin.turned_nan_in
        return last is not None and "softmax" in op_name(last)

    def is_float16(self) -> bool:
        dtypes = {dtype_of(node) for node in self.origin.suspects} - {None}
        return torch.float16 in (dtypes or {operand.dtype for operand in self.operands.values()})


class Cause(NamedTuple):
    fits: Callable[[Facts], bool]
    hint: str
    #: What follows the operator's name in the headline.
    clause: str


_CAUSES = (
    Cause(
        lambda facts: is_mean_of_no_targets(facts.node, facts.operands) and "weight" not in facts.operands,
        "The mean over no targets is 0/0. The gradients are 0, so the weights are unharmed. Truncation may have cut "
        "off every label. Filter out such samples, or use reduction='sum' and divide by a count that is at least 1.",
        "whose targets are all ignore_index",
    ),
    Cause(
        lambda facts: facts.is_empty(),
        "The mean of nothing is NaN. A mask has probably selected no element. Use sum(), and divide by a count that "
        "is at least 1.",
        "which got an empty tensor",
    ),
    Cause(
        lambda facts: facts.op.endswith("ctc_loss") and not facts.is_nan,
        "The target is too long for its input: it needs a frame for each label, and one more between repeated labels. "
        "Filter out such samples or downsample less. zero_infinity=True ignores them.",
        "which found no alignment for a target",
    ),
    Cause(
        lambda facts: facts.op in (*_LOGS, "sqrt", "rsqrt", "pow") and facts.is_nan and facts.is_first_bad,
        "Check that it is given probabilities or variances, and not logits. If only rounding takes the value below 0, "
        "clamp it to a small positive number first. A clamp to 0 would leave the gradient infinite.",
        "which got a negative number",
    ),
    Cause(
        lambda facts: facts.op in _LOGS and facts.has_zero("self"),
        "If that is a probability which has underflowed, use log_softmax or logsigmoid on the logits. Otherwise, "
        "clamp the value above 0 first.",
        "which got 0",
    ),
    Cause(
        lambda facts: facts.op == "div" and facts.has_zero("other"),
        "The divisor may be the size of an empty mask, or the norm of a vector of zeros. Clamp it above 0, or leave "
        "those entries out before dividing. F.normalize does that for a norm.",
        "which divided by 0",
    ),
    Cause(
        lambda facts: facts.op in ("acos", "asin", "atanh"),
        "Rounding can take a cosine just past 1. Clamp it to (-1 + 1e-6, 1 - 1e-6), since the gradient is infinite "
        "at both ends.",
        "which got a value that is not strictly between -1 and 1",
    ),
    Cause(
        lambda facts: facts.op in ("std", "var", "std_mean", "var_mean") and facts.is_nan and not facts.is_float16(),
        "The variance of one value is 0/0. If the last batch has one sample, use drop_last=True. Or pass correction=0.",
        "which probably got a single value",
    ),
    Cause(
        lambda facts: facts.op in ("exp", "expm1") and not facts.is_nan,
        "exp overflows above 88 in float32, and above 11 in float16. Use softmax, logsumexp or softplus if one fits. "
        "Bound a predicted log-variance or log-ratio with clamp.",
        "which overflowed",
    ),
    Cause(
        lambda facts: all(map(has_unsaved_constant, facts.origin.suspects)) and facts.feeds_softmax(),
        "softmax gives NaN for a row that is all -inf, as when a sequence is all padding. Filter out empty samples, "
        "or leave one position in each row unmasked. If no row is like that, the mask itself holds a NaN.",
        "which seems to have masked a whole row before softmax",
    ),
    Cause(
        lambda facts: facts.op == "masked_fill" or (facts.op == "where" and not facts.is_nan),
        "A masked entry has reached the loss. A target may be one of the masked classes, or a whole row may be masked "
        "before a max. Or the -inf was multiplied by 0 or summed, as in an entropy or with label smoothing.",
        "which seems to have filled in an infinity",
    ),
    Cause(
        lambda facts: facts.is_float16() and facts.origin.can_only_overflow(),
        "float16 holds nothing above 65,504, and GradScaler does not protect the forward pass. Use bfloat16, or run "
        "this part in float32.",
        "which overflowed float16",
    ),
)


def cause_of(origin: Origin) -> Cause | None:
    """Return the row that explains what the suspects did, if one does."""
    if not origin.suspects or origin.obstacle or not origin.is_in_an_operation:
        return None
    facts = Facts(origin)
    return next((row for row in _CAUSES if row.fits(facts)), None)


_GRADIENT_HINT = (
    "Look for a root or an arc cosine at the end of its range, a NaN that where() or a mask hides from the loss but "
    "not from the gradient, a hand-written backward, or a learning rate that is too high."
)
_DROPPED_HINT = (
    "Leaving a bad value out of the loss with where() or a mask does not clear its gradient, since 0 times NaN is "
    "NaN. Mask the operands before this operation, and not its result."
)
_ROOT_HINT = (
    "A root has an infinite gradient at 0, as in the distance between two equal points. Use sqrt(x + 1e-12), or "
    "torch.linalg.vector_norm, whose gradient there is 0."
)
_ARC_HINT = "Its gradient is infinite at -1 and 1. Clamp the operand to (-1 + 1e-6, 1 - 1e-6)."
_DERIVATIVE_HINTS = {"sqrt": _ROOT_HINT, "pow": _ROOT_HINT, "acos": _ARC_HINT, "asin": _ARC_HINT}


def gradient_hint(suspects: Sequence[Node], nodes: Sequence[Node]) -> str:
    if suspects and dropped_nodes(nodes).issuperset(suspects):
        return _DROPPED_HINT
    hints = {_DERIVATIVE_HINTS.get(op_name(node), _GRADIENT_HINT) for node in suspects}
    return hints.pop() if len(hints) == 1 else _GRADIENT_HINT
