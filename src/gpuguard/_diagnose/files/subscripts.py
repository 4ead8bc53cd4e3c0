"""Reads the source of a dataset's `__getitem__`, to see which attributes it subscripts with the sample's index."""

import ast
import functools
import inspect
import linecache
import tokenize
from types import CodeType, FunctionType
from typing import Any

from .introspect import attributes_of

_POSITIONAL_ACCESSORS = {"iloc", "iat", "values"}
_MAX_CALL_DEPTH = 4


class Subscripts:
    """How `__getitem__`, and the methods that it calls, use the dataset's attributes.

    Everything is empty if the source is not available, as for a class that was typed at a prompt.
    """

    def __init__(self, dataset: object) -> None:
        #: The attributes that are subscripted with the index as it was given, as in `self.paths[index]`.
        self.direct: set[str] = set()
        #: Those of them that go through `iloc` or the like. A pandas table is otherwise subscripted by label.
        self.positional: set[str] = set()
        #: The attributes that are subscripted with anything else, as in `self.paths[self.order[index]]`.
        self.indirect: set[str] = set()
        #: Whether the index is reassigned, or another sample may be returned, as in `return self[index + 1]`.
        self.changes_index = False

        self._classes = type(dataset).__mro__
        self._attributes = attributes_of(dataset)
        self._visit_method("__getitem__", self._classes, index_argument=0, depth=0)

    def _visit_method(self, name: str, classes: tuple[type, ...], index_argument: int | None, depth: int) -> None:
        """Visit the first of the classes' methods of that name. `index_argument` is the index's position, if any."""
        owner = next((base for base in classes if name in vars(base)), None)
        function = None if owner is None or depth > _MAX_CALL_DEPTH else _parse_method(vars(owner)[name])
        if owner is None or function is None:
            return
        this, *parameters = [argument.arg for argument in function.args.posonlyargs + function.args.args] or [""]
        index = None if index_argument is None or index_argument >= len(parameters) else parameters[index_argument]
        if index is not None and _reassigns(function, index):
            self.changes_index = True

        for node in ast.walk(function):
            if isinstance(node, ast.Subscript):
                self._visit_subscript(node, this, index)
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
                receiver = node.func.value
                arguments = [argument for argument in node.args if not _is_name(argument, this)]
                position = next((n for n, argument in enumerate(arguments) if _is_index(argument, index)), None)
                is_super = isinstance(receiver, ast.Call) and _is_name(receiver.func, "super")
                is_parent = any(_is_name(receiver, base.__name__) for base in self._classes)
                if node.func.attr == "__getitem__" and position is None:
                    self.changes_index = True
                elif _is_name(receiver, this):
                    self._visit_method(node.func.attr, self._classes, position, depth + 1)
                elif is_super or is_parent:
                    parents = self._classes[self._classes.index(owner) + 1 :]
                    self._visit_method(node.func.attr, parents, position, depth + 1)

    def _visit_subscript(self, node: ast.Subscript, this: str, index: str | None) -> None:
        if self._is_column_name(node.slice, this):
            return
        # Walk from `self.table["path"].iloc` down to `self`, and collect ["iloc", "table"].
        names = []
        target = node.value
        while isinstance(target, ast.Attribute | ast.Subscript):
            if isinstance(target, ast.Attribute):
                names.append(target.attr)
            elif not self._is_column_name(target.slice, this):
                return  # This is a part of a row, as in `self.samples[index][0]`.
            target = target.value
        if not _is_name(target, this):
            return
        if not names:
            self.changes_index = True
            return

        name = self._resolve_property(names[-1])
        row = node.slice.elts[0] if isinstance(node.slice, ast.Tuple) and node.slice.elts else node.slice
        if not _is_index(row, index):
            self.indirect.add(name)
            return
        self.direct.add(name)
        if _POSITIONAL_ACCESSORS.intersection(names[:-1]):
            self.positional.add(name)

    def _is_column_name(self, key: ast.expr, this: str) -> bool:
        if isinstance(key, ast.Attribute) and _is_name(key.value, this):
            return type(self._attributes.get(key.attr)) is str
        return isinstance(key, ast.Constant) and isinstance(key.value, str)

    def _resolve_property(self, name: str) -> str:
        """Return the attribute that a property merely stands for, as `masks` does for `targets` in torchvision."""
        value = self._attributes.get(name)
        getter = _parse_method(value.fget) if type(value) is property else None
        match getter and getter.body[-1]:
            case ast.Return(ast.Attribute(ast.Name(), attribute)):
                return str(attribute)
        return name


def _parse_method(method: Any) -> ast.FunctionDef | None:
    if type(method) is not FunctionType:
        return None
    wrapped = vars(method).get("__wrapped__")
    return _parse_code(method.__code__) if wrapped is None else _parse_method(wrapped)


@functools.lru_cache(maxsize=64)
def _parse_code(code: CodeType) -> ast.FunctionDef | None:
    # Given a code object, inspect.getsource would search every loaded module, which wakes the lazy ones.
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    try:
        source = "".join(inspect.getblock(lines))
        # The `if` lets an indented method parse, even if a string in it is not indented.
        tree = ast.parse(f"if True:\n{source}" if source[:1].isspace() else source)
    except (SyntaxError, tokenize.TokenError):
        return None
    function = next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)
    # The names differ if the file was edited after it was imported.
    return function if function is not None and function.name == code.co_name else None


def _is_name(node: ast.AST, name: str | None) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _is_index(node: ast.AST, index: str | None) -> bool:
    """Return True for the index, also in a form with the same value: `int(index)`, `index.item()`, `index.tolist()`."""
    match node:
        case ast.Call(ast.Name("int"), [operand]) | ast.Call(ast.Attribute(operand, "item" | "tolist"), []):
            return _is_name(operand, index)
    return _is_name(node, index)


def _reassigns(function: ast.FunctionDef, index: str) -> bool:
    nodes = list(ast.walk(function))
    harmless = [node.targets[0] for node in nodes if isinstance(node, ast.Assign) and _is_index(node.value, index)]
    stores = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    return any(node.id == index and node not in harmless for node in stores)
