"""What each of torch's operators can do to finite values, as far as the search needs to know.

An operator that is in none of these sets is assumed to fail only by overflow.
"""

from collections.abc import Collection, Mapping

from torch import Tensor

from .._torch.private.graph import custom_function_of
from .finiteness import is_plain
from .graph_nodes import Node, has_constant_operand, inputs_of, is_leaf, op_name
from .saved_tensors import saved_option

#: torch's number for reduction="mean".
_MEAN = 1
#: How many operations may lie between a bad value and the `where` that drops it.
_DROP_DISTANCE = 3


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: They give the same values in another shape.
RESHAPES = _names("view unsafe_view reshape_alias squeeze unsqueeze clone alias")

#: Finite operands give a finite result.
HARMLESS = RESHAPES | _names(
    """t transpose permute expand repeat as_strided flip roll slice select split split_with_sizes unbind index
    index_select masked_select gather embedding neg abs relu leaky_relu hardtanh elu gelu silu softplus tanh sigmoid
    log_sigmoid softmax safe_softmax log_softmax max min amax amin maximum minimum sort topk tril triu clamp clamp_min
    clamp_max sin cos erf max_pool2d_with_indices upsample_nearest2d nan_to_num cat stack where"""
)

#: They may drop a bad value, so one among their operands need not be what reached the loss.
FILTERS = _names(
    """where masked_fill masked_select index index_put index_select gather embedding select slice split unbind nansum
    split_with_sizes nan_to_num clamp clamp_min clamp_max max min amax amin maximum minimum topk tril triu
    nll_loss nll_loss2d"""
)

#: They do not save an operand that needs no gradient, so the graph cannot show whether it was finite.
_SAVE_NO_CONSTANT = _names("add sub cat stack where baddbmm index_put copy copy_slices masked_scatter")

#: They are undefined or infinite for some operands of ordinary size.
_SINGULAR = _names(
    """log log2 log10 log1p logit xlogy sqrt rsqrt reciprocal pow div fmod remainder exp exp2 expm1 sinh cosh tan acos
    asin acosh atanh erfinv lgamma digamma std var std_mean var_mean ctc_loss cudnn_ctc_loss linalg_inv_ex
    linalg_solve_ex linalg_solve_triangular linalg_slogdet linalg_cholesky_ex"""
)

#: Their derivative is undefined or infinite at a point where their value is finite.
_SINGULAR_DERIVATIVE = _names(
    "sqrt pow acos asin acosh atan2 angle hypot xlogy linalg_svd linalg_eigh linalg_eig linalg_qr"
)
#: Programs use these to leave bad values out of the loss. The gradient there is 0, and 0 times NaN is still NaN.
_DROPS_VALUES = _names("where masked_fill masked_select index index_put nansum nan_to_num")
#: Their derivative is bad wherever their value is, which matters if the program goes on to drop that value.
_BAD_DERIVATIVE_IF_DROPPED = _SINGULAR_DERIVATIVE | _names(
    "log log2 log10 log1p rsqrt reciprocal div exp std logsumexp softmax mse_loss smooth_l1_loss huber_loss"
)
#: They can turn a bad gradient into 0, because they select and do not multiply.
STOPS_GRADIENTS = _names(
    """relu threshold hardtanh clamp clamp_min clamp_max maximum minimum where masked_fill index_put copy_slices tril
    triu cat constant_pad_nd norm linalg_vector_norm"""
)

#: Parts of the names of operators and custom Functions that bring values from other ranks.
_COLLECTIVES = ("allreduce", "allgather", "alltoall", "reducescatter", "waittensor", "syncbatchnorm")

#: They draw no random numbers and keep no state, unlike dropout and batch norm, so they are safe to run again.
REPLAYABLE = (HARMLESS - RESHAPES - {"as_strided"}) | _names(
    """add sub rsub mul div pow log log2 log10 log1p logit xlogy exp expm1 sqrt rsqrt reciprocal sinh cosh tan acos asin
    acosh atanh erfinv lgamma digamma fmod remainder sum nansum mean std var cumsum mm addmm bmm baddbmm mv dot
    convolution native_layer_norm masked_fill index_put mse_loss smooth_l1_loss huber_loss nll_loss nll_loss2d
    binary_cross_entropy_with_logits"""
)


def has_unsaved_constant(node: Node) -> bool:
    """Return True if the operation took a constant that it did not save, such as an added mask or a target."""
    op = op_name(node)
    return op == "masked_fill" or (op in _SAVE_NO_CONSTANT and has_constant_operand(node))


def is_first_layer(node: Node) -> bool:
    """Return True for a layer that takes data. It needs no saved tensor, so it works once backward has freed them."""
    op = op_name(node)
    return op == "embedding" or (op in ("addmm", "mm", "convolution") and has_constant_operand(node))


def is_collective(node: Node) -> bool:
    """Return True for an operation whose result has values from other ranks, going by its name."""
    name = op_name(node).lower().replace("_", "")
    return any(word in name for word in _COLLECTIVES)


def is_reentrant_checkpoint(node: Node) -> bool:
    """DeepSpeed and Megatron name theirs as torch does."""
    return custom_function_of(node) is not None and "Checkpoint" in op_name(node)


def is_singular(node: Node, operands: Mapping[str, Tensor]) -> bool:
    """Return True if the operation can fail without any large operand, as `log` does at 0."""
    if custom_function_of(node) is not None or is_mean_of_no_targets(node, operands):
        return True
    op = op_name(node)
    if op == "mean":
        return bool(saved_option(node, "self_sym_numel") == 0)
    if op == "div" and "other" in operands and is_plain(operands["other"]):
        return not operands["other"].all()
    return op in _SINGULAR and not is_whole_power(node)


def is_mean_of_no_targets(node: Node, operands: Mapping[str, Tensor]) -> bool:
    """Return True for a classification loss that divided by 0, as it does when every target is ignored."""
    total_weight = operands.get("total_weight")
    if total_weight is None or saved_option(node, "reduction") != _MEAN or not is_plain(total_weight):
        return False
    return total_weight.item() == 0


def is_whole_power(node: Node) -> bool:
    """Return True for a power such as `x ** 2`, which is smooth everywhere."""
    exponent = saved_option(node, "exponent")
    return isinstance(exponent, int | float) and exponent >= 0 and exponent % 1 == 0


def risky_nodes(nodes: Collection[Node]) -> set[Node]:
    """Return the operations that can give a bad gradient although the loss is finite and nothing overflows."""
    singular = {node for node in nodes if op_name(node) in _SINGULAR_DERIVATIVE and not is_whole_power(node)}
    return singular | dropped_nodes(nodes)


def dropped_nodes(nodes: Collection[Node]) -> set[Node]:
    """Return the operations that may have made a bad value which the program then left out of its loss."""
    dropped: set[Node] = set()
    level = {node for node in nodes if op_name(node) in _DROPS_VALUES}
    for _ in range(_DROP_DISTANCE):
        level = {source for node in level for source, _ in inputs_of(node) if not is_leaf(source)}
        dropped |= {node for node in level if op_name(node) in _BAD_DERIVATIVE_IF_DROPPED}
    return dropped
