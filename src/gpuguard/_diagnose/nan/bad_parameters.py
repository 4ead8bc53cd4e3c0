"""Findings for a value that was already in a parameter when the forward pass began."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._findings.non_finite import NonFiniteFinding
from ..._findings.sample import Basis, Sample
from ..._nan.graph_nodes import Node, has_constant_operand, latest_first, leaves_of, op_name, walk
from ..._nan.op_kinds import risky_nodes
from ..._record.sampler_indices import list_indices
from ..samples.lookup import batch_of_step
from .module_tree import ModuleTree
from .nan_hints import gradient_hint
from .origin import Origin, Step, name_ops, name_steps

#: The record of batches does not go back further.
_MOST_STEPS = 64
#: Each costs a walk of the graph.
_MOST_RISKY_NODES = 32

_LOADED_HINT = "Look for a damaged checkpoint, weights that were never initialized, or a cast to float16."
_ADAM_HINT = (
    "It is float16, in which gradients and updates overflow easily. Adam's eps of 1e-8 is 0 there, so its update can "
    "be 0/0. Keep the parameters in float32 and use autocast, or use bfloat16."
)


def was_spoiled_by_a_peer(origin: Origin, step: Step) -> bool:
    """One rank's bad loss spoils every rank's weights, so all the others find them bad one step later."""
    if not origin.parameters or not step.history.last_steps() or _earlier_bad_step(origin, step):
        return False
    return origin.parameters[0].requires_grad and origin.parameters[0].dtype != torch.float16


def _earlier_bad_step(origin: Origin, step: Step) -> int | None:
    """Return the step at which a run of bad losses began, if it is this model's or the bad parameters' model's."""
    runs = step.history.runs
    return min((runs[model] for model in (step.loss.model, *map(id, origin.parameters)) if model in runs), default=None)


def parameter_finding(origin: Origin, step: Step, modules: ModuleTree, *, guesses_cause: bool) -> NonFiniteFinding:
    """Name the parameter, and say what can have spoiled it. That sets `origin.suspects`."""
    first = origin.parameters[0]
    others = f", and in {len(origin.parameters) - 1:,} more" if len(origin.parameters) > 1 else ""
    probably = "probably " if origin.obstacle else ""
    began = f"It was {probably}already in {modules.describe_parameter(first)}{others}."
    finding = step.finding(began)
    if slots := modules.slots_of(first):
        owner = modules.name_of(slots[0].module)
        finding = finding._replace(parameters_module=None if probably else owner.path, parameters_place=owner.text)
    origin.suspects = []
    if not guesses_cause:
        return finding
    if first.requires_grad and (bad_step := _earlier_bad_step(origin, step)):
        hint = f"The loss of step {bad_step:,} was bad too, and the optimizer has probably stepped on it."
        return finding._replace(sample=_batch_that_spoiled_it(step, range(bad_step, bad_step + 1)), hint=hint)
    if not first.requires_grad or not step.history.last_steps():
        return finding._replace(hint=f"No training step is known to have changed it. {_LOADED_HINT}")
    origin.suspects = [] if step.checks_gradients else _guess_gradient(step.nodes, origin.parameters)
    hint = gradient_hint(origin.suspects, step.nodes)
    if origin.suspects:
        began += f" The last loss was finite, so the likeliest cause is the gradient of {name_ops(origin.suspects)}."
    elif first.dtype == torch.float16:
        return finding._replace(hint=_ADAM_HINT)
    else:
        began += " The last loss was finite, so its gradient or the optimizer did that, unless weights were loaded."
    return finding._replace(began=began, sample=_batch_that_spoiled_it(step, step.history.last_steps()), hint=hint)


def _batch_that_spoiled_it(step: Step, steps: range) -> Sample | None:
    """With gradient accumulation any batch of the last update may have done it, so all are candidates or none."""
    trained = f"on which {name_steps(steps)} trained"
    batches = list(dict.fromkeys(batch_of_step(step.deliveries, number) for number in steps[-_MOST_STEPS:]))
    last = batches[-1]
    if last is None or not last.text:
        return None
    if len(batches) == 1:
        return last._replace(text=f"{last.text}, {trained}")
    lists = [batch.facts()["candidates"] if batch and batch.dataset == last.dataset else () for batch in batches]
    if not all(lists) or len(steps) > _MOST_STEPS:
        return Sample(f"one of those {trained}", basis=Basis.TIMING)
    indices = tuple(dict.fromkeys(itertools.chain(*lists)))
    text = f"one of these indices of the dataset: {list_indices(indices)}, {trained}"
    return Sample(text, basis=Basis.TIMING, dataset=last.dataset, candidates=indices)


def _guess_gradient(nodes: Sequence[Node], spoiled: Sequence[Tensor]) -> list[Node]:
    """Return the operations whose gradient may have spoiled these parameters, unless there are too many to try."""
    risky = latest_first(node for node in risky_nodes(nodes) if not _has_epsilon(node))
    bad = set(map(id, spoiled))
    before = {node: set(map(id, leaves_of(walk(node)))) for node in risky} if len(risky) <= _MOST_RISKY_NODES else {}
    # relu and the like stop some NaNs, so not every parameter before the culprit need be bad.
    return [node for node, leaves in before.items() if len(leaves & bad) >= len(leaves) / 2]


def _has_epsilon(node: Node) -> bool:
    """Return True if a constant was added to the operand that matters, as in `sqrt(x + 1e-8)`."""
    source = node.next_functions[-1 if op_name(node) == "div" else 0][0]
    return source is not None and op_name(source) == "add" and has_constant_operand(source)
