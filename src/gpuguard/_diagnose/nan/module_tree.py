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
from ..._nan.node_sites import NodeSite
from ..._text import printable
from ..._torch.frames import SourceLine
from ..._torch.modules import ModuleName, name_in_model
from ..._torch.private.graph import fsdp_parameter_classes, fsdp_parameter_forms, is_from_dynamo, members_of
from .origin import COMPILED_CODE, name_op

_SECONDS_FOR_PARAMETERS = 1.0


class _Slot(NamedTuple):
    """A parameter's or a buffer's place in a model."""

    module: nn.Module
    attribute: str


def _instances_of(classes: Sequence[type]) -> list[Any]:
    """Return every live instance of the classes and their subclasses, without running any of their code."""
    family: dict[int, type] = {}
    waiting = list(classes)
    while waiting:
        subclass = waiting.pop()
        if id(subclass) not in family:
            family[id(subclass)] = subclass
            waiting += type.__subclasses__(subclass)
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
        self._paths: dict[int, str] = {}
        self._roots: dict[int, nn.Module] = {}
        self._slots: dict[int, list[_Slot]] = defaultdict(list)
        self._by_path: dict[tuple[int, str], nn.Module] = {}
        children = {id(child) for module in modules for child in members_of(module)[0].values()}
        trees = [(root, list(_descendants(root))) for root in modules if id(root) not in children]
        # Two models may share a module, as a wrapper does with what it wraps. The larger one names it.
        for root, descendants in sorted(trees, key=lambda tree: -len(tree[1])):
            for path, module in descendants:
                if id(module) not in self._paths:
                    self._add(root, path, module)

    def _add(self, root: nn.Module, path: str, module: nn.Module) -> None:
        self._paths[id(module)] = path
        self._roots[id(module)] = root
        self._by_path[id(root), path] = module
        for attribute, tensor in members_of(module)[1].items():
            self._slots[id(tensor)].append(_Slot(module, attribute))

    def _name_of(self, module: nn.Module) -> ModuleName:
        return name_in_model(module, self._paths.get(id(module), ""), self._roots.get(id(module), module))

    def shard_of(self, parameter: Tensor) -> Tensor:
        """Return this rank's part of a parameter that FSDP2 has gathered, or any other parameter as it is."""
        return self._shards.get(id(parameter), parameter)

    def _slots_of(self, tensor: Tensor) -> list[_Slot]:
        return self._slots.get(id(tensor)) or self._slots.get(id(self.shard_of(tensor)), [])

    def describe_tensor(self, tensor: Tensor) -> str:
        """Return words such as "the parameter head.weight", with the name that a state_dict has."""
        noun = "parameter" if is_parameter(tensor) else "buffer"
        for module, attribute in self._slots_of(tensor):
            return printable(f"the {noun} " + f"{self._paths[id(module)]}.{attribute}".removeprefix("."))
        return f"a {noun} of shape {list(tensor.shape)}"

    def owner_of(self, tensor: Tensor) -> ModuleName | None:
        return next((self._name_of(slot.module) for slot in self._slots_of(tensor)), None)

    def _parameters(self, root_ids: set[int]) -> list[Tensor]:
        modules = (module for (root_id, _), module in self._by_path.items() if root_id in root_ids)
        return [tensor for module in modules for tensor in members_of(module)[1].values() if is_parameter(tensor)]

    def frozen_beside(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Return the parameters that need no gradient, of the models that these belong to."""
        root_ids = {id(self._roots[id(slot.module)]) for parameter in parameters for slot in self._slots_of(parameter)}
        return [parameter for parameter in self._parameters(root_ids) if not parameter.requires_grad]

    def nan_parameters(self) -> list[Tensor]:
        """Return the parameters of any model that hold a NaN."""
        parameters = self._parameters(set(map(id, self._roots.values())))
        return bad_among((tensor for tensor in parameters if not nn.parameter.is_lazy(tensor)), Level.NAN)

    def suspect(self, node: Node, nodes: Sequence[Node]) -> SuspectOp:
        """Describe a node whose site is unknown, by its own parameter or else by those that were used around it.

        Args:
            nodes: The graph's operations, latest first.
        """
        if is_compiled(node):  # It takes the parameters of all its modules.
            return SuspectOp(COMPILED_CODE)
        own = self._user_of_parameter(node)
        if own is None:
            return SuspectOp(name_op(node), place=self._guess_place(node, nodes) if node in nodes else None)
        name = self._name_of(own)
        is_shared = len(self._slots_of(own_parameter(node))) > 1  # type: ignore[arg-type]
        return SuspectOp(name_op(node), None if is_shared else name.path, name.text)

    def with_site(self, suspect: SuspectOp, site: NodeSite | None) -> SuspectOp:
        if site is None:
            return suspect
        module = site.module() if site.module else None
        if module is not None:
            suspect = suspect._replace(module=self._name_of(module).path, place=self._name_of(module).text)
        line, caller = site.line, site.caller
        if suspect.op == COMPILED_CODE and site.code is not None and is_from_dynamo(site.code):
            # Dynamo's code has the lines of no statement in particular, so only the function can be named.
            line = SourceLine(site.code.co_filename, site.code.co_firstlineno, site.code.co_name)
            caller = line if site.users_code is site.code else caller
        return suspect._replace(line=line, caller=caller)

    def _guess_place(self, node: Node, nodes: Sequence[Node]) -> str | None:
        position = nodes.index(node)
        before = self._first_with_parameter(nodes[position + 1 :])
        after = self._first_with_parameter(nodes[:position][::-1])
        if before is None:
            return None if after is None else f"before {self._name_of(after).text}"
        around = None if after is None else self._around(before, after)
        return f"after {self._name_of(before).text}" if around is None else self._name_of(around).text

    def _first_with_parameter(self, nodes: Sequence[Node]) -> nn.Module | None:
        modules = map(self._user_of_parameter, nodes)
        return next((module for module in modules if module is not None), None)

    def _user_of_parameter(self, node: Node) -> nn.Module | None:
        parameter = own_parameter(node)
        owners = [] if parameter is None else [slot.module for slot in self._slots_of(parameter)]
        # A language model's head often shares its weight with the embedding.
        is_lookup = op_name(node) == "embedding"
        fitting = [owner for owner in owners if issubclass(type(owner), nn.Embedding) == is_lookup]
        return next(iter(fitting or owners), None)

    def _around(self, before: nn.Module, after: nn.Module) -> nn.Module | None:
        """Return the innermost module that runs both, unless that is the whole model."""
        root = self._roots[id(before)]
        if root is not self._roots[id(after)] or before is after:
            return None
        pairs = zip(self._paths[id(before)].split("."), self._paths[id(after)].split("."), strict=False)
        path = ".".join(first for first, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        module = self._by_path.get((id(root), path)) if path else None
        return None if issubclass(type(module), nn.ModuleList | nn.ModuleDict) else module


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
