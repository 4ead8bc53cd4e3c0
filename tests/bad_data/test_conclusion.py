"""What an audit concludes from the counts of a dataset's labels."""

import pytest
import torch
from helpers import flat
from hypothesis import given
from hypothesis import strategies as st

import gpuguard
from gpuguard._diagnose.labels.conclusion import Survey, conclude

CLEAN = list(range(10)) * 50
FROM_ONE = [label + 1 for label in CLEAN]


def conclusion_of(dataset, num_classes, **options):
    return flat(gpuguard.audit(dataset, num_classes, **options)).partition("conclusion ")[2]


def test_conclusions():
    for labels, num_classes, words in [
        (CLEAN, 10, "Every label that was read is in range."),
        ([], 10, "No label was found"),
        ([-100] * 9, 10, "No label was found"),
        ([*CLEAN, 38, -7, 4000], 10, "A few samples look corrupt"),
        ([*CLEAN, 38, 255], 10, "A few samples look corrupt"),
        ([label + 1 for label in CLEAN], 10, "The labels start at 1"),
        ([*range(1, 1001)] * 2, 1000, "The labels start at 1"),
        ([*range(1, 300), 1000], 1000, "Either the labels start at 1"),
        ([[label, 255] for label in CLEAN], 10, "pass ignore_index=255"),
        ([*CLEAN, *[-1] * 99], 10, "pass ignore_index=-1"),
        ([*CLEAN, 255], 10, "255 usually marks"),
        ([*([label, 255] for label in CLEAN), [38]], 10, "pass ignore_index=255. Rare labels are out of range too"),
        ([[0, 255]] * 9, 2, "Map 255 to 1"),
        ([[0, 255], *[[0, 0]] * 99], 2, "Map 255 to 1"),
        ([-1, 1] * 9, 2, "map -1 to 0"),
        ([-1, 0, 1] * 9, 3, "start at -1, so that 2 never occurs, add 1"),
        ([-1] * 9, 3, "Leave this data out"),
        ([[255, -100]] * 9, 19, "Leave this data out"),
        ([[label, 255, -100] for label in CLEAN], 10, "map 255 to -100"),
        (CLEAN, 7, "more classes than the 7 given: label 9 needs num_classes=10"),
        (CLEAN, 9, "more classes than the 9 given"),
        ([*range(300)] * 3, 200, "more classes than the 200 given"),
        ([*range(1010)] * 3, 1000, "more classes than the 1000 given"),
        ([*CLEAN, 10], 10, "Or 10 is no class, but padding or a mistake"),
        ([*CLEAN * 9, 10, 11, 12, 13, *[14] * 200], 10, "more classes than the 10 given: label 14"),
        ([0, 70, 140] * 9, 3, "or the labels are codes"),
        ([label - 5 for label in CLEAN], 10, "some labels are negative"),
        ([*FROM_ONE, 11], 10, "0 never occurs. Subtract 1 from each that is not ignored. Rare labels"),
        ([*FROM_ONE, 11, 4000, -3], 10, "is not ignored. Rare labels are out of range too, and may be corrupt: -3, 11"),
        ([*range(1, 13)] * 50, 10, "or the labels are codes that must be mapped to 0..9"),
        ([*FROM_ONE, 0], 10, "Either the labels start at 1"),
        ([*CLEAN, 4000], 7, "label 9 needs num_classes=10. Rare labels"),
        ([[label, 255] for label in FROM_ONE], 10, "unlabelled pixels, but other labels are out of range too"),
        ([[0, 1, 1, grey, 255] for grey in range(2, 255)], 3, "resized with interpolation"),
        ([0, 70, 140] * 9, 1, "so num_classes is wrong"),
        ([1] * 9, 1, "so num_classes is wrong"),
        ([[7, 60000, 51000 + row] for row in range(9)], 50257, "comes from another tokenizer"),
        ([[7, 50257]] * 9, 50257, "only if you added tokens"),
        ([*[[7, 8]] * 99, [7, 60000]], 50257, "A few samples look corrupt"),
    ]:
        assert words in conclusion_of(labels, num_classes), words
    assert "needs num_classes=4" in conclusion_of([0, 1, 2, 3] * 9, 3, ignore_index=0)


@pytest.mark.parametrize("labels", [[0, 3, 255], [-1, -1, -1], [1, 255, -100], [0, 131, 255]])
def test_an_audit_and_a_finding_give_the_same_advice_for_the_same_labels(labels):
    with pytest.raises(gpuguard.OutOfRangeError) as caught:
        gpuguard.check_targets(torch.tensor([labels]), 5)
    assert caught.value.hint == conclusion_of([("image", labels)] * 9, 5)


def test_following_the_conclusion_for_labels_from_1_and_one_bad_sample_gives_a_clean_dataset():
    labels = [*FROM_ONE[:417], 11, *FROM_ONE[417:]]
    conclusion = conclusion_of(labels, 10)
    assert "Subtract 1" in conclusion and conclusion.endswith("may be corrupt: 11.")
    assert "num_classes=" not in conclusion
    del labels[417]
    report = gpuguard.audit([label - 1 for label in labels], 10)
    assert (report.bad, list(report.counts)) == ([], list(range(10)))


class Named(list):
    def __init__(self, classes):
        super().__init__(("image", label) for label in [*range(len(classes))] * 9)
        self.classes = classes


@pytest.mark.parametrize("folder", [".ipynb_checkpoints", "__MACOSX", ".DS_Store"])
def test_a_folder_that_is_no_class_is_named_whatever_the_class_count(folder):
    for num_classes in (2, 3, 4, None):
        conclusion = conclusion_of(Named([folder, "cat", "dog", "fox"]), num_classes)
        assert conclusion.count(f"'cat', 'dog', 'fox'. '{folder}' is a folder that is no class") == 1
        assert "num_classes=4" not in conclusion
        assert ("not at fault" in conclusion) == (num_classes == 3)


@pytest.mark.parametrize(
    "classes", [["__background__", "a", "b"], [".", "a", "b"], [".NET", "Go", "C"], [".jpg", ".png", "other"]]
)
def test_a_real_class_with_an_odd_name_is_not_called_a_stray_folder(classes):
    conclusion = conclusion_of(Named(classes), 2)
    assert "need num_classes=3" in conclusion and "no class" not in conclusion


@given(
    st.dictionaries(st.integers(-3, 14) | st.sampled_from([-100, 131, 255, 60000]), st.sampled_from([1, 3, 50, 999])),
    st.integers(1, 12),
    st.sampled_from([None, -100, 0, 255]),
    st.none() | st.lists(st.text() | st.just(".git"), max_size=30),
)
def test_any_counts_get_one_short_printable_conclusion(counts, num_classes, ignore_index, classes):
    bad = sum(count for label, count in counts.items() if label not in (*range(num_classes), ignore_index))
    conclusion = conclude(Survey(counts, num_classes, ignore_index, sum(counts.values()), bad, classes or ()))
    assert conclusion.isprintable() and 0 < len(conclusion) < 1500
    assert ("is in range" in conclusion or "No label was found" in conclusion) == (not bad)
    assert "to 0..0" not in conclusion
    if "The labels start at 1" in conclusion:
        assert 0 not in counts
