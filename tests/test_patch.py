import copy
import inspect
import pickle

import pytest

from gpuguard._patch import Patches


def tagged(tag):
    return lambda original: lambda *args: f"{tag}({original(*args)})"


def library():
    class Base:
        def inherited(self):
            return "inherited"

    class Library(Base):
        @staticmethod
        def static():
            return "static"

    return Library


def test_restoring_leaves_the_class_as_it_was():
    owner, patches = library(), Patches()
    before = dict(vars(owner))
    for name in ["inherited", "static", "static"]:
        patches.replace(owner, name, tagged("ours"))
    assert (owner().inherited(), owner().static()) == ("ours(inherited)", "ours(static)")
    patches.restore()
    assert dict(vars(owner)) == before


def test_another_librarys_wrapper_is_kept():
    owner, ours, theirs = library(), Patches(), Patches()
    ours.replace(owner, "static", tagged("ours"))
    theirs.replace(owner, "static", tagged("theirs"))
    ours.restore()
    ours.replace(owner, "static", tagged("again"))
    assert owner.static() == "theirs(ours(static))"
    ours.replace(owner, "static", tagged("top"), stay_on_top=True)
    assert owner.static() == "top(theirs(ours(static)))"
    for patches in (ours, theirs, ours):
        patches.restore()
    assert owner.static() == "static"


def test_a_wrapped_method_gets_its_instance_and_keeps_its_signature():
    owner, patches = library(), Patches()
    before = dict(vars(owner))
    for name in ("inherited", "static"):
        patches.wrap(owner, name, lambda wrapped, instance, args, kwargs: (instance, wrapped(*args, **kwargs)))
    instance = owner()
    assert (instance.inherited(), instance.static()) == ((instance, "inherited"), (None, "static"))
    assert str(inspect.signature(owner.inherited)) == "(self)"
    patches.restore()
    assert dict(vars(owner)) == before


class Numbers(list):
    def total(self):
        return sum(self)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_wrapped_method_can_still_be_copied_and_pickled(clone):
    patches = Patches()
    for name in ("total", "__len__"):
        patches.wrap(Numbers, name, lambda wrapped, _, args, kwargs: wrapped(*args, **kwargs))
    numbers = Numbers([3, 4])
    assert (clone(numbers.total)(), clone(Numbers.total)(numbers)) == (7, 7)
    assert (clone(numbers.__len__)(), clone(Numbers.__len__)(numbers)) == (2, 2)
    patches.restore()
