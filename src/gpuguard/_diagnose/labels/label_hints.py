"""The likely cause of class labels that are out of range, for a finding and for an audit alike.

A finding has seen one batch, or only one value of it, and an audit has seen a whole dataset. Both describe what they
saw as `LabelFacts`, so that the same labels get the same advice.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from .class_list import advise_on_stray_folders, describe_classes, stray_folders
from .hint import Hint, first_that_fits

# Fewer labels than this may all be -1 by chance, if -1 is one of two classes.
_FEWEST_FOR_A_SPLIT = 8
# Few classifiers have this many classes, and few vocabularies have fewer tokens.
_SMALL_VOCABULARY = 5000


def is_marker(label: float, num_classes: float) -> bool:
    """Return True if the label is one that datasets use for "no label". Close to the classes, 255 is just a number."""
    return label in (-1, -100) or (label in (255, 65535) and label > num_classes + 5)


@dataclass(frozen=True, kw_only=True)
class LabelFacts:
    """What is known of some labels, at least one of which is out of range."""

    num_classes: int
    #: The lowest and the highest label that is out of range.
    bad: tuple[int, int]
    #: The same for the labels in range. None if there are none, or if they were not seen.
    good: tuple[int, int] | None
    #: How many labels are out of range. None if only one value was seen, as in record mode.
    bad_count: int | None
    #: The highest bad label below 255.
    largest_below_255: int | None
    ignore_index: int | None
    #: Whether `ignore_index` occurs among the labels.
    has_ignored: bool
    #: Whether a sample has many labels, as a segmentation mask does.
    may_be_mask: bool
    #: Whether a sample may have a label for each of its tokens, and whether the model is known to predict tokens.
    may_be_sequence: bool
    is_language_model: bool = False
    #: The dataset's own `classes`, if it has them.
    classes: Sequence[str] = ()
    #: The name of the operator, if it takes no `ignore_index`.
    op_without_ignore_index: str | None = None
    #: Whether the number of classes is the width of a model's output, and not an argument called `num_classes`.
    has_head: bool = False
    #: The `gpuguard.audit` call that would tell the causes apart. An audit's own facts have none.
    audit_call: str | None = None

    def only_bad_label_is(self, label: int) -> bool:
        """Return True if every bad label that was seen has this value."""
        return self.bad == (label, label)

    @property
    def only_marker_is_bad(self) -> bool:
        """Whether the bad labels are all the same marker for "no label"."""
        return self.only_bad_label_is(self.bad[0]) and is_marker(self.bad[0], self.num_classes)

    @property
    def may_be_binary_mask(self) -> bool:
        """Whether the labels may be only 0 and 255. Then 255 is the foreground, which must never be ignored."""
        return self.num_classes <= 2 and self.only_bad_label_is(255) and self.good in (None, (0, 0))

    @property
    def may_be_tokens(self) -> bool:
        """Whether the bad labels may be tokens that lie past the end of a vocabulary."""
        is_large = self.may_be_sequence and self.bad[1] >= _SMALL_VOCABULARY
        return (self.is_language_model or is_large) and self.bad[0] > 0 and not self.classes

    @property
    def has_zero(self) -> bool:
        """Whether class 0 was seen, which shows that the labels do not start at 1."""
        return (self.good is not None and self.good[0] <= 0) or (self.ignore_index == 0 and self.has_ignored)

    def size_for(self, num_classes: int) -> str:
        """Return what so many classes need: "12 outputs" or "num_classes=12"."""
        return f"{num_classes} outputs" if self.has_head else f"num_classes={num_classes}"

    @property
    def fields(self) -> dict[str, object]:
        """The values that the text of a hint about these labels may use."""
        largest = self.bad[1]
        return {
            "num_classes": self.num_classes,
            "high": self.num_classes - 1,
            "largest": largest,
            "marker": self.bad[0],
            "marked": "unlabelled pixels" if self.bad[0] > 0 else "labels to skip",
            "ignore_index": self.ignore_index,
            "op": self.op_without_ignore_index,
            "head": "the head" if self.has_head else "num_classes",
            "needs": f"label {largest} needs {self.size_for(largest + 1)}",
            "audit_tells_which": f"{self.audit_call} tells which." if self.audit_call else "",
        }


def _largest_beside_255(labels: LabelFacts) -> int:
    """Return the highest other bad label if the bad labels are all positive and end at 255, or else 0."""
    if labels.bad[0] > 0 and labels.bad[1] == 255:
        return labels.largest_below_255 or 0
    return 0


def _is_interpolated(labels: LabelFacts) -> bool:
    """Return True if a mask has values far from its classes and below 255, as blending the two would give."""
    far_from_classes = min(128, 2 * labels.num_classes + 16)
    return labels.may_be_mask and labels.num_classes < 128 and _largest_beside_255(labels) >= far_from_classes


def _may_be_signs(labels: LabelFacts) -> bool:
    """Return True if the two classes may be called -1 and 1."""
    if labels.num_classes != 2 or not labels.only_bad_label_is(-1):
        return False
    if labels.good is None:
        return (labels.bad_count or 1) < _FEWEST_FOR_A_SPLIT
    return labels.good == (1, 1)


def _may_start_at_minus_one(labels: LabelFacts) -> bool:
    """Return True if -1 occurs and the last class was not seen."""
    has_last_class = labels.good is not None and labels.good[1] == labels.num_classes - 1
    # A batch of text seldom holds the last token, so its absence shows nothing.
    return labels.only_bad_label_is(-1) and not has_last_class and not labels.is_language_model


#: The causes that the bad values give away by themselves: how a mask was saved, and markers for "no label".
BY_VALUE: tuple[Hint[LabelFacts], ...] = (
    Hint(
        "binary mask",
        lambda labels: labels.may_be_binary_mask,
        "If the mask holds only 0 and 255, then 255 is its foreground. Map 255 to 1 when you load it.",
    ),
    Hint(
        "one class",
        lambda labels: labels.num_classes <= 1,
        "Fewer than two classes leave nothing to choose between, so {head} is wrong. There must be one output for each "
        "class, which is 2 for yes or no. Only a binary loss, such as BCEWithLogitsLoss, takes a single output.",
    ),
    Hint(
        "interpolated mask",
        _is_interpolated,
        "Values between the labels and 255 suggest a mask that was resized with interpolation, saved as JPEG, or "
        "drawn in shades of grey. Resize with mode='nearest', then map its values to class numbers.",
    ),
    Hint(
        "void and more",
        lambda labels: is_marker(255, labels.num_classes) and _largest_beside_255(labels),
        "255 usually marks unlabelled pixels, but other labels are out of range too. Check the number of classes, "
        "and how the mask's values are mapped to them. {audit_tells_which}",
    ),
    Hint(
        "signs",
        _may_be_signs,
        "If the two classes are -1 and 1, map -1 to 0. If -1 marks a missing label, leave those entries out.",
    ),
    Hint(
        "unlabelled",
        lambda labels: labels.only_marker_is_bad and labels.bad_count and labels.good is None,
        "There are no labels at all, only {marker}, as in a test split whose labels are withheld. Leave this data out "
        "of the loss: with every label ignored, its mean would be NaN.",
    ),
    Hint(
        "marker without ignore_index",
        lambda labels: labels.only_marker_is_bad and labels.op_without_ignore_index,
        "{marker} usually marks void or unlabelled entries, but {op} has no ignore_index. If so, replace them with 0 "
        "first, and mask them out of the result.",
    ),
    Hint(
        "two markers",
        lambda labels: labels.only_marker_is_bad and labels.has_ignored,
        "{marker} usually marks labels to skip, and these labels also have {ignore_index} for that. Only one value can "
        "be ignored, so if both mean the same, map {marker} to {ignore_index}.",
    ),
    Hint(
        "marker or first class",
        _may_start_at_minus_one,
        "If the labels start at -1, so that {high} never occurs, add 1 to each. If -1 marks labels to skip, pass "
        "ignore_index=-1, and leave out any split that has no labels. {audit_tells_which}",
    ),
    Hint(
        "marker",
        lambda labels: labels.only_marker_is_bad,
        "{marker} usually marks {marked}. If so, pass ignore_index={marker}.",
    ),
)

#: The causes that are left when nothing shows whether the bad labels are rare. A larger head would silence a corrupt
#: label too, so it is never the only advice.
BY_RANGE: tuple[Hint[LabelFacts], ...] = (
    Hint(
        "negative",
        lambda labels: labels.bad[0] < 0,
        "Labels count from 0, and some labels are negative. Either those samples are corrupt, or the labels must be "
        "mapped to 0..{high}. {audit_tells_which}",
    ),
    Hint(
        "tokens",
        lambda labels: labels.may_be_tokens,
        "If the labels are tokens, {largest} is corrupt or comes from another tokenizer. Check that the tokenizer "
        "belongs to this model, and resize the model only if you added tokens yourself. If they are classes, check "
        "their number, and that they are mapped to 0..{high}.",
    ),
    Hint(
        "one short",
        lambda labels: labels.only_bad_label_is(labels.num_classes) and labels.has_zero,
        "Labels count from 0, so {head} may be one short: {needs}. Or {largest} is no class, but padding or a mistake "
        "in the data. {audit_tells_which}",
    ),
    Hint(
        "labels from 1",
        lambda labels: labels.only_bad_label_is(labels.num_classes),
        "Either the labels start at 1 and need 1 subtracted, or {head} is one short and {needs}. {audit_tells_which}",
    ),
    Hint(
        "class count",
        lambda labels: True,
        "Either there are more classes than {num_classes}, and {needs}, or the labels are codes that must be mapped to "
        "0..{high}, or they are corrupt. {audit_tells_which}",
    ),
)


def hint_by_classes(labels: LabelFacts) -> str | None:
    """Return the cause, if the dataset has a name for each bad label."""
    if labels.bad[0] < 0 or labels.bad[1] >= len(labels.classes):
        return None
    if len(labels.classes) - len(stray_folders(labels.classes)) <= labels.num_classes:
        return f"The samples are not at fault. {advise_on_stray_folders(labels.classes)}"
    size = labels.size_for(len(labels.classes))
    return advise_on_stray_folders(labels.classes) or (
        f"{describe_classes(labels.classes)} If they are all real classes, they need {size}. If one is not, take it "
        "out of the dataset and number the others from 0."
    )


def hint_by_value(labels: LabelFacts) -> str | None:
    """Return the cause that the bad values give away by themselves, if they do."""
    return first_that_fits(BY_VALUE, labels, labels.fields)


def hint_by_range(labels: LabelFacts) -> str:
    """Return the causes that fit where the bad labels lie. There always are some."""
    return first_that_fits(BY_RANGE, labels, labels.fields) or ""
