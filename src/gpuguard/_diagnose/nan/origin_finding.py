"""Turns the end of a search into a finding: the sentence, the module, the line, the sample and the hint."""

from collections.abc import Sequence

from ..._findings.non_finite import NonFiniteFinding, SuspectOp
from ..._findings.sample import Basis, Sample
from ..._nan.finiteness import Level
from ..._nan.gradient_check import BadGradients
from ..._nan.graph_nodes import Node, is_compiled, is_leaf, is_parameter
from ..._nan.node_hook import has_node_hooks, site_of
from ..._nan.op_kinds import has_unsaved_constant, is_collective
from ..._torch.private.graph import creation_number, custom_function_of
from ..._torch.private.state import in_backward
from ..._torch.ranks import rank, rank_number
from ..._torch.torch_frames import in_pipeline_stage
from ..samples.lookup import NanEvidence, batch_of_step, batch_sizes, sample_of_nan
from . import batch_rows
from .bad_parameters import parameter_finding, was_spoiled_by_a_peer
from .divergence import growing_losses, with_divergence
from .later_lines import with_fingerprints
from .module_tree import ModuleTree, bad_among
from .nan_hints import cause_of, gradient_hint
from .origin import MOST_SUSPECTS, Origin, Step, name_op, name_ops, name_steps

_DATA_HINT = "Look for a missing value, a log of 0 or a division by 0 in the dataset and its transforms."
_NO_GRAPH_HINT = (
    "That may be an input, a frozen layer's weight or output, or something that your loop has computed or trains by "
    "hand. Look for a missing value, a log of 0, a division by 0 or an overflow there."
)
#: These operands come from no sample, except that binary_cross_entropy may have a `weight` for each.
_WEIGHTS = ("weight", "pos_weight", "running_mean", "running_var")
_CLASS_WEIGHT_HINT = (
    "A weight such as 1 / count is infinite for a class with no sample. Clamp the counts to at least 1."
)
_AUDIT_HINT = " gpuguard.audit(dataset).non_finite lists the samples that hold a NaN or an infinity."


def make_finding(origin: Origin, step: Step) -> NonFiniteFinding:
    """Return the finding for a value that a search has followed."""
    modules = ModuleTree()
    origin.parameters += bad_among(map(modules.shard_of, origin.unread_parameters), origin.level)
    is_from_outside = origin.bad_operand and not origin.parameters
    has_diverged = not is_from_outside and bool(growing_losses(step.history.finite_losses))
    if not has_diverged and (way := _way_from_another_rank(origin, step, modules)):
        return step.received(way)
    if origin.parameters:
        finding = parameter_finding(origin, step, modules, guesses_cause=not has_diverged)
    else:
        finding = _value_finding(origin, step)
    finding = finding._replace(suspects=_describe_suspects(origin.suspects, step.nodes, modules))
    return with_divergence(finding, step) if has_diverged and not _is_holder(finding.sample) else finding


def gradient_finding(bad: BadGradients, step: Step) -> NonFiniteFinding:
    """Return what can be said of a bad gradient whose loss was finite."""
    if bad.scale is not None:
        step = step._replace(problem=f"{step.problem}, although GradScaler has cut its scale to {bad.scale:.3g}")
    if rank() and not bad.is_own:
        return step.received("its own loss was finite")
    suspects = list(bad.culprits)
    hint = gradient_hint(suspects, bad.nodes)
    if not suspects:
        began = "It began during backward, or was left in the gradient from an earlier one."
        hint += " torch.autograd.detect_anomaly() names the operation that makes a NaN in backward."
        return step.finding(began, sample=batch_of_step(step.deliveries, step.loss.step), hint=hint)
    operand, sums = bad.culprits[suspects[0]]
    has_rows = sums and sums.values.dim() and not (is_leaf(operand) and is_parameter(operand.variable))
    origin = Origin(bad.loss.level, suspects, first_bad=operand, row_sums=[sums] if sums and has_rows else [])
    return step.finding(
        f"It began in the gradient of {name_ops(suspects)}.",
        suspects=_describe_suspects(suspects, bad.nodes, ModuleTree()),
        names_origin=_may_fill_fields(suspects),
        position=_position(origin),
        sample=_find_sample(origin, step._replace(nodes=bad.nodes, data=bad.data)),
        hint=hint,
    )


def finding_without_search(step: Step, why: str, *, is_own: bool = False) -> NonFiniteFinding:
    """Return what the record of batches and the earlier losses say of a loss whose graph cannot be read."""
    sample = sample_of_nan(step.deliveries, NanEvidence(step.loss.step)) if step.deliveries else None
    finding = step.finding(sample=sample, hint=why)
    if _is_holder(sample):
        return finding._replace(began="It probably came in with the data.", hint=_DATA_HINT + _AUDIT_HINT)
    if growing_losses(step.history.finite_losses):
        return with_divergence(finding, step)
    if rank() and not is_own:
        # One rank's NaN reaches all the others a step later, and they must not list their own clean files.
        began = f"Rank {rank_number()} may only have received it. {why}"
        return NonFiniteFinding(step.problem, step.loss.step, began)
    return finding


def finding_without_graph(step: Step) -> NonFiniteFinding:
    """Return what can be said of a tensor that was computed without a gradient."""
    parameters = bad_among(ModuleTree().parameters(), Level.NAN)
    if parameters:
        origin = Origin(Level.NAN, parameters=parameters, obstacle="It has no graph.")
        return make_finding(origin, step)._replace(problem=f"{step.problem}, and has no graph")
    began = "It has no graph to search, and no parameter was found to hold it."
    hint = (
        "Look at the model's input, such as an observation, and at what is computed from its output, such as a mask "
        "that hides every action. If this part runs with gradients enabled, gpuguard names the operation."
    )
    return step.finding(began, hint=hint)


def _describe_suspects(suspects: Sequence[Node], nodes: Sequence[Node], modules: ModuleTree) -> tuple[SuspectOp, ...]:
    shown = {node: modules.with_site(modules.suspect(node, nodes), site_of(node)) for node in suspects[:MOST_SUSPECTS]}
    lacks_lines = has_node_hooks() and not all(map(site_of, shown))
    return with_fingerprints(shown, nodes) if lacks_lines else tuple(shown.values())


def _way_from_another_rank(origin: Origin, step: Step, modules: ModuleTree) -> str | None:
    """Return how the value reached this rank, if it seems to have begun on another."""
    if not rank():
        return None
    if was_spoiled_by_a_peer(origin, step):
        # Gradients are averaged, so a rank cannot tell its own bad one from a peer's once the step is over.
        steps = name_steps(step.history.last_steps())
        advice = f'If no rank reports {steps}, it began in a gradient or an update: try nan="raise"'
        return f"it was already in {modules.describe_parameter(origin.parameters[0])}. {advice}"
    is_nan_from_operation = origin.is_in_an_operation and origin.level is Level.NAN and not origin.obstacle
    if is_nan_from_operation and origin.unread_parameters and origin.can_only_overflow():
        return f"it is in another rank's shard of {modules.describe_parameter(origin.unread_parameters[0])}"
    if origin.bad_operand and is_leaf(origin.first_bad) and in_pipeline_stage():
        return "it was already in the output of the stage before"
    collectives = list(filter(is_collective, origin.suspects))
    return f"it came out of {name_ops(collectives)}" if collectives else None


def _value_finding(origin: Origin, step: Step) -> NonFiniteFinding:
    sample = _find_sample(origin, step)
    unlikely = tuple(dict.fromkeys(map(name_op, origin.unlikely)))[:MOST_SUSPECTS]
    if origin.unread_parameters and not origin.obstacle:
        unlikely += ("another rank's shard of a parameter",)
    hint: str | None
    if _is_holder(sample):
        entry = "" if origin.obstacle else f", through an operand of {name_ops(origin.suspects)}"
        began, hint = f"It came in with the data{entry}.", _DATA_HINT + _AUDIT_HINT
    else:
        began, hint = _explain(origin, "probably " if unlikely else "")
    if rank() and sample is not None and sample.basis is Basis.TIMING and not _began_in_graph(origin):
        sample = None  # An operand with no graph may have been gathered from another rank.
    # Beside less likely operations a suspect is a guess, unless the value was first seen in its result.
    is_certain = not origin.obstacle and (not unlikely or origin.suspects == [origin.first_bad])
    finding = step.finding(began, names_origin=is_certain and _may_fill_fields(origin.suspects), unlikely=unlikely)
    return finding._replace(position=_position(origin), sample=sample, hint=hint)


def _may_fill_fields(suspects: Sequence[Node]) -> bool:
    """A field holds what all the suspects agree on, so all must be described, and compiled code is no operation."""
    return len(suspects) <= MOST_SUSPECTS and not any(map(is_compiled, suspects))


def _is_holder(sample: Sample | None) -> bool:
    """Return whether the record shows that the sample was loaded with a NaN or an infinity."""
    return sample is not None and sample.basis is Basis.ONLY_HOLDER


def _began_in_graph(origin: Origin) -> bool:
    """Return False if an operand with no graph held the value, or may have."""
    if origin.bad_operand or origin.obstacle:
        return False
    if cause_of(origin) is not None:
        return True
    return not any(has_unsaved_constant(node) or custom_function_of(node) for node in origin.suspects)


def _find_sample(origin: Origin, step: Step) -> Sample | None:
    is_for_each_sample = origin.bad_operand == "weight" and name_op(origin.suspects[0]).startswith("binary_cross")
    if not step.deliveries or (origin.bad_operand in _WEIGHTS and not is_for_each_sample):
        return None
    bad_rows = {}
    for size in batch_sizes(step.deliveries, step.loss.step) if origin.row_sums else ():
        keeps_order = is_leaf(origin.first_bad) or batch_rows.keeps_row_order(origin.first_bad, size)
        if keeps_order and (rows := batch_rows.bad_rows(origin.row_sums, size, step.nodes)):
            bad_rows[size] = rows
    # Inside a reentrant checkpoint the nodes are those of backward's own thread, and their numbers say nothing.
    sequence_number = creation_number(step.nodes[0]) if step.nodes and not in_backward() else None
    evidence = NanEvidence(step.loss.step, sequence_number, step.data, bad_rows, _began_in_graph(origin))
    return sample_of_nan(step.deliveries, evidence)


def _explain(origin: Origin, probably: str) -> tuple[str, str | None]:
    """Return the sentence that says where the value began, and the hint."""
    ops = name_ops(origin.suspects)
    cause = cause_of(origin)
    hint = cause.hint if cause else None
    if origin.obstacle:
        return f"It began in {ops or 'a parameter'} or earlier.", origin.obstacle
    if origin.bad_operand:
        argument = "input" if origin.bad_operand in ("self", "mat1", "other") else origin.bad_operand
        is_class_weight = argument == "pos_weight" or (argument == "weight" and ops.startswith("nll_loss"))
        hint = _CLASS_WEIGHT_HINT if is_class_weight else _NO_GRAPH_HINT
        return f"It was already in the {argument} of {ops}, which has no graph.", hint
    if any(map(is_compiled, origin.suspects)):
        hint = "Run the step without torch.compile, as with TORCHDYNAMO_DISABLE=1, to learn the operation."
    if any(map(custom_function_of, origin.suspects)):
        return f"It {probably}began in {ops}, or was already in an operand of it that has no graph.", hint
    if cause is None and all(map(has_unsaved_constant, origin.suspects)):
        return f"It was {probably}already in an operand of {ops} that has no graph.", _NO_GRAPH_HINT
    return f"It {probably}began in {ops}, {cause.clause}." if cause else f"It {probably}began in {ops}.", hint


def _position(origin: Origin) -> str | None:
    """Say where the first bad tensor is bad, which leads to the sample where there is no DataLoader."""
    if not origin.row_sums or not (rows := origin.row_sums[0].bad_rows()):
        return None
    sums = origin.row_sums[0]
    where = f"row {rows[0]}" if len(rows) == 1 else f"{len(rows):,} rows, from row {rows[0]},"
    value = "NaN" if sums.values.isnan().any() else "an infinity"
    text = f"{value} in {where} of a tensor of shape {list(sums.shape)}"
    if origin.turned_nan_in is None:
        return text
    return f"{text}, which {name_op(origin.turned_nan_in)} turned into NaN"
