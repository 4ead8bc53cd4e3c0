"""Findings for a value that was already in a parameter when the forward pass began."""

import itertools
import time

import torch

from ..._findings.non_finite import NonFiniteFinding
from ..._nan.finiteness import Level, level_of
from ..._nan.graph_nodes import leaves_of
from ..._nan.op_kinds import has_unsaved_constant, is_singular
from ..._nan.saved_tensors import Saved
from ..._torch.ranks import rank
from .bad_gradients import guess_from_parameters, has_dropped_values
from .module_tree import ModuleTree
from .nan_hints import GRADIENT_HINT, OTHER_RANK_HINT, cause_of
from .origin import MOST_SUSPECTS, Graph, LastStep, Origin, OriginKind, name_ops

_SECONDS_FOR_FROZEN_PARAMETERS = 1.0

_LOADED_HINT = "Look for a damaged checkpoint, weights that were never initialized, or a cast to float16."
_ADAM_HINT = (
    "It is float16, in which gradients and updates overflow easily. Adam's eps of 1e-8 is 0 there, so its update can "
    "be 0/0. Keep the parameters in float32 and use autocast, or use bfloat16."
)


def look_at_other_parameters(origin: Origin, graph: Graph, modules: ModuleTree) -> None:
    """Blame a parameter that the graph did not show: a shard of FSDP's, or a frozen one."""
    if origin.kind is OriginKind.OPERATION:
        candidates = [modules.shard_of(parameter) for parameter in origin.unread_parameters]
    elif origin.kind is OriginKind.DATA and all(sums.is_bad_in_every_row() for sums in origin.row_sums):
        candidates = modules.frozen_beside(leaves_of(graph.nodes))
    else:
        return
    deadline = time.monotonic() + _SECONDS_FOR_FROZEN_PARAMETERS
    in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, candidates)
    bad = [parameter for parameter in in_time if (level_of(parameter) or Level.FINITE) >= origin.level]
    if bad:
        origin.kind = OriginKind.PARAMETER
        origin.parameters = bad


def parameter_finding(problem: str, origin: Origin, graph: Graph, modules: ModuleTree) -> NonFiniteFinding:
    """Name the parameter, and say what can have spoiled it. That sets `origin.suspects`."""
    first = origin.parameters[0]
    name = modules.tensor_name(first)
    others = f", and in {len(origin.parameters) - 1:,} more" if len(origin.parameters) > 1 else ""
    noun = "parameter" if isinstance(first, torch.nn.Parameter) else "buffer"
    subject = f"the {noun} {name}" if name else f"a {noun} of shape {list(first.shape)}"
    began = f"It was already in {subject}{others}."
    is_trained = first.requires_grad and graph.last_step is not LastStep.NONE
    may_be_gradient = is_trained and graph.last_step is LastStep.LOSS_WAS_FINITE
    origin.suspects = guess_from_parameters(graph.nodes, origin.parameters) if may_be_gradient else []
    if noun == "buffer":
        hint = "Batch norm keeps a NaN from any batch that it sees in training mode, even if that step is skipped."
    elif not is_trained:
        hint = f"No training step is known to have changed it. {_LOADED_HINT}"
    elif origin.suspects:
        began += f" The last loss was finite, so the likeliest cause is the gradient of {name_ops(origin.suspects)}."
        origin.drops_values = has_dropped_values(origin.suspects[0], graph.nodes)
        cause = cause_of(origin)
        hint = cause.hint if cause else GRADIENT_HINT
    elif graph.last_step is LastStep.AN_EARLIER_LOSS_WAS_BAD:
        hint = "An earlier loss was not finite either, and the optimizer has probably stepped on its gradients."
    elif first.dtype == torch.float16:
        hint = _ADAM_HINT
    elif may_be_gradient:
        began += " The last loss was finite, so its gradient or the optimizer did that, unless weights were loaded."
        hint = GRADIENT_HINT
    else:
        began += " The last gradients were finite, so the optimizer did that, unless weights were loaded."
        hint = "Check its learning rate and its eps, and any state that it has loaded."
    if is_trained and rank():
        hint += f" {OTHER_RANK_HINT}"
    module = None if origin.suspects else modules.owner_name(first)
    return NonFiniteFinding(problem, began, parameters_module=module, hint=hint)


def is_in_another_shard(origin: Origin) -> bool:
    """Return True if there is a NaN after a parameter that FSDP has freed, and the suspects could only overflow."""
    if not origin.unread_parameters or origin.level is not Level.NAN:
        return False
    return not any(has_unsaved_constant(node) or is_singular(node, Saved(origin.operands)) for node in origin.suspects)


def other_shard_finding(problem: str, origin: Origin, modules: ModuleTree) -> NonFiniteFinding:
    origin.suspects = []
    names = " or ".join(filter(None, map(modules.tensor_name, origin.unread_parameters[:MOST_SUSPECTS])))
    began = f"It was probably already in another rank's shard of {names or 'a parameter'}."
    return NonFiniteFinding(problem, began, hint="FSDP has freed the whole parameter. Read the other ranks' output.")
