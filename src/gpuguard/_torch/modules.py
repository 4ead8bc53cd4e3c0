"""Finds the nn.Modules that are running, and names the innermost as its model does."""

from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from torch.nn import Module

from .._text import printable
from .frames import outward


def with_subclasses(*classes: type) -> dict[int, type]:
    """Return the classes and all that derive from them, by id, so that no metaclass's code runs."""
    family: dict[int, type] = {}
    waiting = list(classes)
    while waiting:
        subclass = waiting.pop()
        if id(subclass) not in family:
            family[id(subclass)] = subclass
            waiting += type.__subclasses__(subclass)
    return family


def running_modules(frame: FrameType | None) -> list[Module]:
    """Return the modules that have a method on the stack, the innermost first.

    Any method counts, because `generate` and `training_step` run outside every forward. Other frames are not looked
    into: before Python 3.13, reading a frame's variables keeps their values alive, such as a training loop's batch.
    """
    # A module may have its method from a mixin.
    class_names = {base.__qualname__ for subclass in with_subclasses(Module).values() for base in subclass.__mro__}
    modules: dict[int, Module] = {}
    for outer in outward(frame):
        code = outer.f_code
        if code.co_argcount and code.co_qualname.rpartition(".")[0] in class_names:
            first_argument = outer.f_locals.get(code.co_varnames[0])
            if issubclass(type(first_argument), Module):  # isinstance would run a proxy's __class__.
                modules.setdefault(id(first_argument), first_argument)  # type: ignore[arg-type]
    return list(modules.values())


class ModuleName(NamedTuple):
    #: What `model.get_submodule` takes, or the class of a module that belongs to no other. This is the `module` field.
    path: str
    #: What a message shows.
    text: str


def name_in_model(module: Module, path: str, model: Module) -> ModuleName:
    """Name a module by its path. A bare position such as `2` tells a reader little, so the text adds the classes."""
    own_class = printable(type(module).__name__)
    path = printable(path)
    first, dot, rest = path.partition(".")
    text = f"{printable(type(model).__name__)}[{first}]{dot}{rest}" if first.isdigit() else path
    if path.rpartition(".")[2].isdigit():
        text += f" ({own_class})"
    return ModuleName(path or own_class, text or own_class)


def name_innermost(running: Sequence[Module]) -> ModuleName | None:
    """Name the innermost module within the outermost that owns it, or else by its class."""
    if not running:
        return None
    innermost, *owners = running
    for owner in reversed(owners):
        for path, module in owner.named_modules():
            if path and module is innermost:
                return name_in_model(innermost, str(path), owner)
    if type(innermost).__module__.startswith("torch."):
        return name_innermost(owners)  # A loss that was made on the spot says less than the module that made it.
    return name_in_model(innermost, "", innermost)
