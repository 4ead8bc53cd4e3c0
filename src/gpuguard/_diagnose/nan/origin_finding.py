"""Turns the end of a search into a finding: the sentence, the module, the line, the sample and the hint."""

from ..._findings.non_finite import NonFiniteFinding, SuspectOp
from ..._nan.finiteness import Level, row_sums_of
from ..._nan.graph_nodes import op_name
from ..._nan.node_sites import NodeSite, site_of
from ..._nan.op_kinds import has_unsaved_constant
from ..._text import printable
from ..._torch.frames import is_users
from ..._torch.private.autograd import custom_function_of
from ..._torch.ranks import rank
from ..._torch.torch_frames import in_pipeline_stage
from . import batch_rows, compiled_nodes
from .bad_gradients import has_dropped_values
from .bad_parameters import is_in_another_shard, look_at_other_parameters, other_shard_finding, parameter_finding
from .batch_rows import Rows
from .module_tree import ModuleTree
from .nan_hints import GRADIENT_HINT, OTHER_RANK_HINT, cause_of
from .origin import MOST_SUSPECTS, Graph, Origin, OriginKind, name_ops


def _leaf_hint() -> str:
    hint = "That tensor requires a gradient, but is no nn.Parameter. "
    if in_pipeline_stage():
        return hint + "In a pipeline, it is probably the output of the stage before, so look there and in the data."
    return hint + "If you train it, an earlier step spoiled it."


def _data_hint(level: Level) -> str:
    hint = "That is data, or was computed without a gradient, as a frozen layer's output is. Look for "
    if level is not Level.NAN:  # An audit passes over infinities, since masks hold them.
        return hint + "a log of 0, a division by 0 or an overflow in the dataset, its transforms and your loop."
    return hint + (
        "a missing value or a division by 0 in the dataset and its transforms. "
        "gpuguard.audit(dataset).non_finite lists such samples."
    )


def describe_level(level: Level) -> str:
    return "NaN" if level is Level.NAN else "infinite"


def with_site(suspect: SuspectOp, site: NodeSite | None, modules: ModuleTree) -> SuspectOp:
    if site is None:
        return suspect
    module = site.module() if site.module else None
    name = suspect.module if module is None else modules.name_of(module)
    return suspect._replace(module=name, line=site.line, caller=site.caller)


def make_finding(problem: str, origin: Origin, graph: Graph) -> NonFiniteFinding:
    """Return the finding. `origin.suspects` is left as the nodes of the finding's suspects."""
    modules = ModuleTree()
    look_at_other_parameters(origin, graph, modules)
    if origin.kind is OriginKind.PARAMETER:
        finding = parameter_finding(problem, origin, graph, modules)
    elif is_in_another_shard(origin):
        finding = other_shard_finding(problem, origin, modules)
    else:
        finding = _value_finding(problem, origin, graph)
    suspects = []
    for node in origin.suspects[:MOST_SUSPECTS]:
        guess = SuspectOp(printable(op_name(node)), modules.guess_module(node, graph.nodes))
        suspects.append(with_site(guess, site_of(node), modules))
    names_origin = finding.names_origin and len(origin.suspects) <= MOST_SUSPECTS
    return finding._replace(suspects=finding.suspects or tuple(suspects), rank=rank(), names_origin=names_origin)


def _value_finding(problem: str, origin: Origin, graph: Graph) -> NonFiniteFinding:
    finding = NonFiniteFinding(problem, names_origin=origin.is_complete)
    if origin.kind is OriginKind.GRADIENT and origin.suspects:
        origin.drops_values = has_dropped_values(origin.suspects[0], graph.nodes)
    if len(origin.suspects) == 1 and compiled_nodes.is_compiled(origin.suspects[0]):
        finding = _inside_compiled_code(finding, origin)
    else:
        finding = _with_cause(finding, origin)
    subject = origin.first_bad or next(iter(origin.suspects), None)

    def rows_of(batch_size: int) -> Rows | None:
        if batch_size == 0:  # The record could not tell.
            return None
        is_input = origin.kind is OriginKind.DATA and origin.bad_operand is None
        if not is_input and (subject is None or not batch_rows.keeps_row_order(subject, batch_size)):
            return None
        return batch_rows.bad_rows(origin.row_sums, batch_size, graph.nodes)

    nan_came_with_data = origin.kind is OriginKind.DATA and origin.level is Level.NAN
    return finding._replace(position=_position(origin), sample=graph.find_sample(rows_of, nan_came_with_data))


def _with_cause(finding: NonFiniteFinding, origin: Origin) -> NonFiniteFinding:
    ops = name_ops(origin.suspects)
    cause = cause_of(origin)
    hint = cause.hint if cause else None
    unlikely = tuple(dict.fromkeys(map(printable, map(op_name, origin.unlikely))))[:MOST_SUSPECTS]
    if origin.unread_parameters:
        unlikely += ("another rank's shard of a parameter",)
    probably = "probably " if unlikely else ""
    if origin.ran_out_of_time:
        began = f"The search ran out of time at {ops or 'a parameter'}, so it began there or earlier."
    elif origin.has_hidden_tensors:
        began = f"It began in {printable(op_name(origin.first_bad))} or earlier."
        hint = "A checkpoint or a saved-tensor hook, as for offloading, holds the tensors that would say more."
        origin.suspects = [origin.first_bad]
        unlikely = ()
    elif origin.kind is OriginKind.GRADIENT and not origin.suspects:
        began = "It began during backward, or was left in the gradient from an earlier one."
        hint = f"{GRADIENT_HINT} {OTHER_RANK_HINT}" if rank() else GRADIENT_HINT
    elif origin.kind is OriginKind.GRADIENT:
        began = f"It began in the gradient of {ops}."
    elif origin.kind is OriginKind.DATA and origin.bad_operand is None:
        began = f"It came in with the data: the input of {ops} held it already."
        hint = _leaf_hint()
    elif origin.bad_operand == "pos_weight" or (origin.bad_operand == "weight" and ops.startswith("nll_loss")):
        began = f"It came in with the class weights: the {origin.bad_operand} of {ops} held it already."
        hint = "A weight such as 1 / count is infinite for a class with no sample. Clamp the counts to at least 1."
    elif origin.kind is OriginKind.DATA:
        argument = "input" if origin.bad_operand in ("self", "mat1", "other") else origin.bad_operand
        began = f"It came in with the data: the {argument} of {ops} held it already."
        hint = _data_hint(origin.level)
    elif cause is None and all(map(has_unsaved_constant, origin.suspects)):
        began = f"It {probably}came in with the data, through an operand of {ops} that needs no gradient."
        hint = _data_hint(origin.level)
    elif any(custom_function_of(node) for node in origin.suspects):
        began = f"It {probably}began in {ops}, or came in with an operand of it that needs no gradient."
    else:
        began = f"It {probably}began in {ops}, {cause.clause}." if cause else f"It {probably}began in {ops}."
    return finding._replace(began=began, hint=hint, unlikely=unlikely)


def _inside_compiled_code(finding: NonFiniteFinding, origin: Origin) -> NonFiniteFinding:
    first_bad = compiled_nodes.first_bad_saved(origin.suspects[0], list(origin.operands.values()), origin.level)
    finding = finding._replace(
        began="It began in code that torch.compile made, or came in with its data.",
        hint="Run the step without torch.compile, as with TORCHDYNAMO_DISABLE=1, to learn the operation.",
        names_origin=False,
    )
    if first_bad is None:
        return finding
    sums = row_sums_of(first_bad.tensor)
    if sums is not None:
        origin.row_sums.insert(0, sums)
    if first_bad.is_input:
        return finding._replace(
            began="It came in with the data of code that torch.compile made.", hint=_data_hint(origin.level)
        )
    if first_bad.line is None:
        return finding
    caller = first_bad.line if is_users(first_bad.line.filename) else None
    return finding._replace(
        began="It began in code that torch.compile made, at the line below or shortly before it.",
        suspects=(SuspectOp("compiled code", None, first_bad.line, caller),),
    )


def _position(origin: Origin) -> str | None:
    """Say where the first bad tensor is bad, which leads to the sample where there is no DataLoader."""
    sums = next((sums for sums in origin.row_sums if sums.values.dim()), None)
    rows = [] if sums is None else sums.bad_rows()
    if sums is None or not rows:
        return None
    where = f"row {rows[0]}" if len(rows) == 1 else f"{len(rows):,} rows, from row {rows[0]},"
    value = "NaN" if sums.values.isnan().any() else "an infinity"
    text = f"{value} in {where} of a tensor of shape {list(sums.shape)}"
    if origin.turned_nan_in is None:
        return text
    return f"{text}, which {name_ops([origin.turned_nan_in])} turned into NaN"
