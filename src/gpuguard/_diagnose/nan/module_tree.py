"""Names modules and parameters. Backward is given no model, so it finds the program's models on the heap."""

import gc
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._nan.graph_nodes import Node, op_name, own_parameter
from ..._text import printable
from ..._torch.private.autograd import fsdp_parameter_classes, fsdp_parameter_forms, members_of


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

    def name_of(self, module: nn.Module) -> str:
        """Return the module's name in its model, or its class if it is the model."""
        return printable(self._paths.get(id(module)) or type(module).__name__)

    def shard_of(self, parameter: Tensor) -> Tensor:
        """Return this rank's part of a parameter that FSDP2 has gathered, or any other parameter as it is."""
        return self._shards.get(id(parameter), parameter)

    def _slots_of(self, tensor: Tensor) -> list[_Slot]:
        return self._slots.get(id(tensor)) or self._slots.get(id(self.shard_of(tensor)), [])

    def tensor_name(self, tensor: Tensor) -> str | None:
        for module, attribute in self._slots_of(tensor):
            return printable(f"{self._paths[id(module)]}.{attribute}".removeprefix("."))
        return None

    def owner_name(self, tensor: Tensor) -> str | None:
        return next((self.name_of(slot.module) for slot in self._slots_of(tensor)), None)

    def frozen_beside(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Return the parameters that need no gradient, of the models that these belong to."""
        owners = (slot.module for parameter in parameters for slot in self._slots_of(parameter))
        root_ids = {id(self._roots[id(module)]) for module in owners}
        modules = (module for (root_id, _), module in self._by_path.items() if root_id in root_ids)
        tensors = (tensor for module in modules for tensor in members_of(module)[1].values())
        return [tensor for tensor in tensors if isinstance(tensor, nn.Parameter) and not tensor.requires_grad]

    def guess_module(self, node: Node, nodes: Sequence[Node]) -> str | None:
        """Say which module made a node whose site is unknown, from the parameters that were used around it.

        Args:
            nodes: The graph's operations, latest first.
        """
        own = self._user_of_parameter(node)
        if own is not None:
            return self.name_of(own)
        if node not in nodes:
            return None
        position = nodes.index(node)
        before = self._first_with_parameter(nodes[position + 1 :])
        after = self._first_with_parameter(nodes[:position][::-1])
        if before is None:
            return None if after is None else f"before {self._neighbour(after)}"
        around = None if after is None else self._around(before, after)
        return f"after {self._neighbour(before)}" if around is None else self.name_of(around)

    def _neighbour(self, module: nn.Module) -> str:
        """Add the class to a name that is only a position in a Sequential, since "after 2" would read as a count."""
        name = self.name_of(module)
        return f"{name} ({printable(type(module).__name__)})" if name.isdigit() else name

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
