"""What an audit's counts suggest. The first row that fits speaks, and where two causes fit it gives both."""

import statistics
from collections.abc import Callable, Mapping
from typing import NamedTuple

_MARKERS = (255, -1, -100, 65535)


class _Facts(NamedTuple):
    inside: Mapping[int, int]  # the counts of the labels in range
    outside: Mapping[int, int]
    ignored: int | None  # if any sample holds it
    classes: int
    size: int
    bad: int  # samples with a label out of range

    @property
    def few(self) -> bool:
        return self.bad <= max(3, self.size / 20) and 2 * self.bad < self.size

    @property
    def marker(self) -> int | None:
        """A usual void marker. With a neighbour below it, 255 is just a class."""
        alone = (n for n in _MARKERS if n != self.classes and n - 1 not in self.outside)
        return next((n for n in alone if n in self.outside), None)

    @property
    def only_marker(self) -> bool:
        return list(self.outside) == [self.marker]

    @property
    def follow_on(self) -> bool:
        """The bad labels carry on from the last class, with few gaps."""
        return min(self.outside) > 0 and max(self.outside) < self.classes + 2 * len(self.outside)

    @property
    def as_common(self) -> bool:
        """They occur about as often as real classes do."""
        return 4 * statistics.median(self.outside.values()) >= statistics.median(self.inside.values() or [0])

    @property
    def from_one(self) -> bool:
        return list(self.outside) == [self.classes] and 0 not in self.inside and self.ignored != 0


_ROWS: tuple[tuple[Callable[[_Facts], object], str], ...] = (
    (
        lambda f: f.only_marker and not f.inside,
        "No sample has a label, only {marker}, as in a test split whose labels are withheld. Leave this data out of "
        "the loss: with every label ignored, its mean would be NaN.",
    ),
    (
        lambda f: f.only_marker and f.marker == 255 and f.classes <= 2 and list(f.inside) == [0],
        "The only labels are 0 and 255, as in a binary mask. Map 255 to 1 when you load it.",
    ),
    (
        lambda f: f.only_marker and f.marker == -1 and f.classes == 2 and list(f.inside) == [1],
        "The only labels are -1 and 1. If those are the two classes, map -1 to 0.",
    ),
    (
        lambda f: f.only_marker and f.marker == -1 and f.classes - 1 not in (*f.inside, f.ignored),
        "-1 occurs and {high} does not, so the labels may start at -1 and need 1 added. Only if -1 stands for no "
        "label, pass ignore_index=-1.",
    ),
    (
        lambda f: f.only_marker and f.ignored is not None,
        "{marker} and {ignored} both occur, and a loss ignores only one value. If {marker} also stands for no label, "
        "map it to {ignored}. If not, these samples are corrupt.",
    ),
    (
        lambda f: f.only_marker and f.few,
        "Few samples hold {marker}. Either they are corrupt, or it is a void marker that needs ignore_index={marker}.",
    ),
    (
        lambda f: f.only_marker,
        "{marker} looks like a void marker, for what has no label. Pass ignore_index={marker} to the loss, and leave "
        "out any split that has no labels at all.",
    ),
    (
        lambda f: f.marker is not None and not f.few,
        "{marker} looks like a void marker, but other labels are out of range too. Audit again with "
        "ignore_index={marker} to see them alone.",
    ),
    (
        lambda f: f.from_one and len(f.inside) == f.classes - 1 and (f.as_common or not f.few),
        "The labels start at 1: they run from 1 to {classes}, and 0 never occurs. Subtract 1 from each that is not "
        "ignored.",
    ),
    (
        lambda f: f.from_one,
        "{classes} occurs and 0 does not. Either the labels start at 1 and need 1 subtracted, or there is one more "
        "class than was given, or these samples are corrupt.",
    ),
    (
        lambda f: f.follow_on and (not f.few or (f.as_common and f.bad > 3)),
        "There are more classes than the {classes} given: label {largest} needs num_classes={needed}.",
    ),
    (
        lambda f: f.follow_on,
        "Few samples are bad, and their labels are just past the end. Either they are corrupt, or these are rare "
        "classes that need num_classes={needed}.",
    ),
    (
        lambda f: f.few,
        "A few samples look corrupt, and the rest fit the class count. Mend or drop them.",
    ),
    (
        lambda f: min(f.outside) > 0,
        "Too many samples are bad for stray errors. Either there are more classes than the {classes} given (label "
        "{largest} needs num_classes={needed}), or the labels are codes that must be mapped to 0..{high}.",
    ),
    (
        lambda f: True,
        "Too many samples are bad for stray errors, and some labels are negative. Check how they are mapped to "
        "0..{high}.",
    ),
)


def conclude(
    inside: Mapping[int, int],
    outside: Mapping[int, int],
    ignored: int | None,
    classes: int,
    size: int,
    bad: int,
    unread: int,
) -> str:
    """`ignored` is None unless it occurs. `bad` samples have a label out of range, and `unread` ones have an error."""
    if not outside:
        if not inside:
            return "No label was found to check." + " See the errors above, and check `key`." * bool(unread)
        return "Every label that could be read is in range." if unread else "Every label is in range."
    facts = _Facts(inside, outside, ignored, classes, size - unread, bad)
    text = next(text for fits, text in _ROWS if fits(facts))
    largest = max(outside)
    return text.format(
        marker=facts.marker, ignored=ignored, classes=classes, high=classes - 1, largest=largest, needed=largest + 1
    )
