"""Names modules and parameters. Backward is given no model, so it finds the program's models on the heap."""

import gc
import itertools
import operator
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._findings.non_finite import SuspectOp
from ..._nan.finiteness import Level, level_of
from ..._nan.graph_nodes import Node, is_compiled, is_parameter, op_name, own_parameter
from ..._nan.node_hook import NodeSite
from ..._text import printable
from ..._torch.modules import ModuleName, name_in_model, with_subclasses
from ..._torch.private.graph import fsdp_parameter_classes, fsdp_parameter_forms, members_of
from .origin import name_op

_SECONDS_FOR_PARAMETERS = 1.0


class _Slot(NamedTuple):
    """A parameter's place in a model."""

    tensor: Tensor
    #: As in the model's state_dict.
    name: str
    module: nn.Module


def _instances_of(classes: Sequence[type]) -> list[Any]:
    """Return every live instance of the classes and their subclasses, without running any of their code."""
    family = with_subclasses(*classes)
    # The list of all objects is made and dropped within one call into C, so no other thread runs while it exists.
    # A thread that was building a tuple would raise SystemError if we held that tuple.
    heap = itertools.chain.from_iterable(map(operator.call, [gc.get_objects]))
    in_use = family.keys() & set(map(id, map(type, heap)))
    referrers = gc.get_referrers(*(family[class_id] for class_id in in_use))
    return [referrer for referrer in referrers if id(type(referrer)) in in_use]


def bad_among(parameters: Iterable[Tensor], level: Level) -> list[Tensor]:
    """Return the parameters that are at least so bad, of as many as there is time to read."""
    deadline = time.monotonic() + _SECONDS_FOR_PARAMETERS
    in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, parameters)
    return [parameter for parameter in in_time if (level_of(parameter) or Level.FINITE) >= level]


class ModuleTree:
    """The modules that are alive. Making one takes about 0.1 s, so it is only done for a finding."""

    def __init__(self) -> None:
        instances = _instances_of([nn.Module, *fsdp_parameter_classes()])
        modules = [instance for instance in instances if issubclass(type(instance), nn.Module)]
        forms = [fsdp_parameter_forms(other) for other in instances if not issubclass(type(other), nn.Module)]
        self._shards: dict[int, Tensor] = {id(whole): shard for whole, shard in forms if whole is not None}
        self._names: dict[int, ModuleName] = {}
        self._slots: dict[int, list[_Slot]] = defaultdict(list)
        children = {id(child) for module in modules for child in members_of(module)[0].values()}
        trees = [(root, list(_descendants(root))) for root in modules if id(root) not in children]
        # Two models may share a module, as a wrapper does with what it wraps. The larger one names it.
        for root, descendants in sorted(trees, key=lambda tree: -len(tree[1])):
            for path, module in descendants:
                if id(module) in self._names:
                    continue
                self._names[id(module)] = name_in_model(module, path, root)
                for attribute, tensor in members_of(module)[1].items():
                    self._slots[id(tensor)].append(_Slot(tensor, f"{path}.{attribute}".removeprefix("."), module))

    def name_of(self, module: nn.Module) -> ModuleName:
        return self._names.get(id(module)) or name_in_model(module, "", module)

    def shard_of(self, parameter: Tensor) -> Tensor:
        """Return this rank's part of a parameter that FSDP2 has gathered, or any other parameter as it is."""
        return self._shards.get(id(parameter), parameter)

    def slots_of(self, tensor: Tensor) -> list[_Slot]:
        return self._slots.get(id(tensor)) or self._slots.get(id(self.shard_of(tensor)), [])

    def describe_parameter(self, tensor: Tensor) -> str:
        slots = self.slots_of(tensor)
        return printable(f"the parameter {slots[0].name}") if slots else f"a parameter of shape {list(tensor.shape)}"

    def parameters(self) -> list[Tensor]:
        tensors = (slot.tensor for slot, *_ in self._slots.values())
        return [tensor for tensor in tensors if is_parameter(tensor) and not nn.parameter.is_lazy(tensor)]

    def suspect(self, node: Node, nodes: Sequence[Node]) -> SuspectOp:
        """Describe a node by its own parameter, or else by the last layer before it. `nodes` are latest first."""
        if is_compiled(node):  # It takes the parameters of all its modules.
            return SuspectOp(name_op(node))
        if users := self._users_of_parameter(node):
            return SuspectOp(name_op(node), users[0].path if len(users) == 1 else None, users[0].text)
        earlier = itertools.dropwhile(lambda other: other is not node, nodes)
        before = next(filter(None, map(self._users_of_parameter, earlier)), None)
        return SuspectOp(name_op(node), place=f"after {before[0].text}" if before else None)

    def with_site(self, suspect: SuspectOp, site: NodeSite | None) -> SuspectOp:
        if site is None:
            return suspect
        if site.module and (module := site.module()) is not None:
            suspect = suspect._replace(module=self.name_of(module).path, place=self.name_of(module).text)
        return suspect._replace(line=site.line, caller=site.caller)

    def _users_of_parameter(self, node: Node) -> list[ModuleName]:
        parameter = own_parameter(node)
        owners = [] if parameter is None else [slot.module for slot in self.slots_of(parameter)]
        # A language model's head often shares its weight with the embedding.
        is_lookup = op_name(node) == "embedding"
        fitting = [owner for owner in owners if issubclass(type(owner), nn.Embedding) == is_lookup]
        return list(map(self.name_of, fitting or owners))


def _descendants(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield what `named_modules()` would, which a model may have overridden."""
    seen = set()
    waiting = [("", root)]
    while waiting:
        path, module = waiting.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            yield path, module
            children = reversed(members_of(module)[0].items())
            waiting += [(f"{path}.{name}".removeprefix("."), child) for name, child in children]
