"""Which operators each group has in this version of torch, and what each mode does with each group."""

import dataclasses
import functools
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from .._settings import Settings
from .._torch.private.dispatcher import DispatchKey, Operator, all_operator_names, find_operator, has_kernel
from .._torch.ranks import is_one_of_several
from .rules import RULES, Rule

#: How many of a watched line's calls sync. A mistake in the code or in the set-up shows within these.
SYNC_CALLS_PER_SITE = 100


class Action(Enum):
    """What a check does on a GPU."""

    #: Sync, and raise at the call. The context survives.
    SYNC = auto()
    #: Run on a sanitized copy, and raise from backward(). The context survives. `deferred` does this above autograd,
    #: so a call that reaches the hooks of this package could not be deferred, and syncs.
    DEFER = auto()
    #: Do not sync. torch's assert ends the context, and the finding becomes a note on that error.
    RECORD = auto()
    #: Sync at a line's first calls, and record after that.
    SYNC_THEN_RECORD = auto()


class _Mode(NamedTuple):
    losses_and_embeddings: Action
    other_checked_groups: Action
    watched_groups: Action


# fmt: off
_MODES = {
    #                 losses_and_embeddings  other_checked_groups  watched_groups
    "strict":   _Mode(Action.SYNC,           Action.SYNC,          Action.SYNC_THEN_RECORD),
    "deferred": _Mode(Action.DEFER,          Action.RECORD,        Action.RECORD),
    "record":   _Mode(Action.RECORD,         Action.RECORD,        Action.RECORD),
}
# fmt: on


@dataclass(frozen=True, slots=True)
class Policy:
    """How one group is treated."""

    action: Action
    #: A watched group is checked only on CUDA, and goes unchecked wherever it cannot be recorded. A checked group
    #: syncs in that case.
    is_watched: bool

    def syncs(self, call_number: int, asserts: bool) -> bool:
        """Return whether a line's call of this number syncs. `asserts` says whether torch's kernel would assert."""
        if self.action is Action.SYNC_THEN_RECORD:
            # A sync holds back only work that was queued behind it anyway, with one exception. NCCL blocks both hosts
            # while it first connects two ranks, and a sync at that time can hang. A line's first calls fall just then,
            # and in any stage of a pipeline, so with several ranks a watched line never syncs.
            return call_number <= SYNC_CALLS_PER_SITE and not is_one_of_several()
        if self.action is Action.RECORD:
            # With no assert to stop it, the operator would go out of bounds in silence.
            return not asserts and not self.is_watched
        return True

    def for_compiled_code(self) -> "Policy":
        """Return the policy inside a compiled graph, which has no place for a sanitized copy."""
        return dataclasses.replace(self, action=Action.RECORD) if self.action is Action.DEFER else self


def policies(settings: Settings) -> dict[str, Policy]:
    """Return the policy of each group that is checked or watched."""
    mode = _MODES[settings.mode]
    by_group = {}
    for group in settings.checked:
        action = mode.losses_and_embeddings if group in ("losses", "embeddings") else mode.other_checked_groups
        by_group[group] = Policy(action, is_watched=False)
    for group in settings.watched:
        by_group[group] = Policy(mode.watched_groups, is_watched=True)
    return by_group


@functools.cache
def operators_in(groups: tuple[str, ...]) -> dict[Operator, list[Rule]]:
    """Return every overload that torch has of these groups' operators, with its most specific such rule first."""
    wanted = {spelling: rule for spelling, rule in RULES.items() if rule.group in groups}
    prefixes = tuple({spelling.partition(".")[0] for spelling in wanted})
    by_operator = {}
    for qualified_name in all_operator_names():
        if not qualified_name.startswith(prefixes):
            continue
        name, _, overload = qualified_name.partition(".")
        spellings = dict.fromkeys((f"{name}.{overload or 'default'}", name, name.removesuffix("_")))
        rules = [wanted[spelling] for spelling in spellings if spelling in wanted]
        # A composite operator arrives as its parts. A kernel on the operator itself would bypass autograd.
        if rules and not has_kernel(qualified_name, DispatchKey.CompositeImplicitAutograd):
            by_operator[find_operator(qualified_name)] = rules
    return by_operator
