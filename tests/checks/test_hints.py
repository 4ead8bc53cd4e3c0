"""Each hint has an input where it must say certain words, a near miss where it must not, and mostly a cure.

The cure is the same program after doing what those words say.
"""

import re
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from cases import evaluate
from helpers import flat, notes, sanitizes
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import gpuguard
from gpuguard import OutOfRangeError
from gpuguard._diagnose import hints
from gpuguard._diagnose.hints import hint_for
from gpuguard._findings import kinds
from gpuguard._findings.out_of_range import CallInfo, OutOfRangeFinding
from gpuguard._findings.sample import Basis, Sample
from gpuguard._torch.frames import SourceLine


class Case(NamedTuple):
    words: str  # the advice that matters
    fitting: object  # source text or a function
    near_miss: object
    cured: object = None  # the same program with the advice followed


def labels(classes, values, options=""):
    return f"F.cross_entropy(Z(1,{classes},{len(values)}), T([{values}]){options})"


def after_clean_batches(classes, values):
    def train():
        for batch in [[0] * len(values)] * 19 + [values]:
            loss = F.cross_entropy(torch.zeros(len(batch), classes), torch.tensor(batch))
        return loss

    return train


def ids(rows, values):
    return f"F.embedding(T({values}), Z({rows},1))"


def ctc(classes, values):
    return f"F.ctc_loss(Z(6,1,{classes}).log_softmax(-1), T([{values}]), [6], [{len(values)}])"


def bce(input, target):
    return f"F.binary_cross_entropy(T([{input}]), T([{target}]))"


def late(kind, value, size, position=(1,), op="op", filename="train.py", ignored=None):
    shape = tuple(each + 1 for each in position)
    return OutOfRangeFinding(
        CallInfo(op, SourceLine(filename, 1, "f")), kind, value, position, shape, 0, size - 1, ignored
    )


def from_dataset(kind, value, size, **facts):
    """Return a finding whose value was traced to a sample."""
    return late(kind, value, size)._replace(sample=Sample("dataset[3]", 3, **facts))


def with_classes(size, *classes):
    return from_dataset(kinds.TARGET, len(classes) - 1, size, classes=classes)


def shifted(held, shift):
    return from_dataset(kinds.TARGET, held + shift, 10, key=1, shift=shift)


CASES = {
    "garbage": Case("uninitialised or corrupt memory", labels(5, [0, 2**40]), labels(5, [0, 9000])),
    "shifted": Case("If that value marks entries to skip, do not shift it", shifted(255, -1), shifted(255, 0)),
    # Labels. The causes that an audit can see too are tested with it.
    "few after clean batches": Case("look at this sample first", after_clean_batches(3, [0, 7]), labels(3, [0, 7])),
    "after clean batches": Case(
        "comes late or rarely, the head is too small",
        after_clean_batches(3, [3, 3]),
        labels(3, [3, 3]),
        after_clean_batches(4, [3, 3]),
    ),
    "no room for the blank": Case(
        "4 symbols besides, label 4 needs 5 outputs", ctc(4, [1, 4]), ctc(4, [1, 9]), ctc(5, [1, 4])
    ),
    # Ids
    "labels as input": Case("Clone the ids before you mask them", ids(9, [3, -100]), ids(9, [3, -99])),
    "negative id": Case("give it a row of its own", ids(9, [3, -1]), ids(9, [3, 20]), ids(10, [3, 9])),
    "one row": Case("its size is probably wrong", ids(1, [0, 7]), ids(2, [0, 7]), ids(8, [0, 7])),
    "positions": Case("truncate it to 4", ids(4, [0, 1, 2, 3, 4]), ids(4, [0, 2, 1, 3, 4]), ids(4, [0, 1, 2, 3])),
    "just past the end": Case(
        "size the table by the largest id plus 1", ids(451, [0, 451]), ids(451, [0, 900]), ids(452, [0, 451])
    ),
    "far past the end": Case("map them to 0..39", ids(40, [3, 57]), ids(40, [3, 41]), ids(40, [3, 4])),
    # Indices
    "no wrapping": Case(
        "If -1 should, add 3", "Z(3).gather(0, T([-1]))", "Z(3)[T([-4])]", "Z(3).gather(0, T([-1]) + 3)"
    ),
    "one entry": Case(
        "needs two output channels", "Z(1).gather(0, T([0,1]))", "Z(2).gather(0, T([0,5]))", "Z(2).gather(0, T([0,1]))"
    ),
    "label field": Case(
        "These indices may be class labels. Either there are more classes than 4",
        from_dataset(kinds.INDEX, 7, 4, key="class_labels"),
        from_dataset(kinds.INDEX, 7, 4, key="lengths"),
    ),
    "label axis": Case(
        "These indices may be class labels. Either the labels start at 1",
        late(kinds.INDEX, 4, 4)._replace(axis=1),
        late(kinds.INDEX, 4, 4)._replace(axis=0),
    ),
    "one past the end": Case(
        "far edge, as of an image, clamp it to 12",
        "Z(13)[T([1,13,6])]",
        "Z(13)[T([1,14,6])]",
        "Z(13)[T([1,13,6]).clamp(max=12)]",
    ),
    "indices as labels": Case(
        "label 4 needs 5 outputs", "Z(3).gather(0, T([0,4]))", "Z(3)[T([0,4])]", "Z(5).gather(0, T([0,4]))"
    ),
    # Probabilities
    "all filtered": Case("removed every choice", "torch.multinomial(Z(2), 1)", "torch.multinomial(T([0,nan]), 1)"),
    "missing target": Case("leave those entries out of the loss", bce(0.5, "nan"), bce("nan", 0.0)),
    "nan": Case("Look for a diverging loss", bce("nan", 0.0), bce(2.0, 0.0)),
    "overflow": Case(
        "In place of exp(), use softmax",
        "torch.multinomial(T([2.,150]).exp(), 1)",
        "torch.multinomial(T([1,-inf]), 1)",
        "torch.multinomial(T([2.,150]).softmax(0), 1)",
    ),
    "logits in a loss": Case(
        "use binary_cross_entropy_with_logits",
        bce(3.1, 0.0),
        bce(1.0001, 0.0),
        "F.binary_cross_entropy_with_logits(T([3.1]), Z(1))",
    ),
    "void or unscaled mask": Case(
        "255 marks void entries, which must be left out",
        bce(".5,.5", "1.,255."),
        bce(0.5, 2.0),
        bce(0.5, 1.0),
    ),
    "logits in sampling": Case(
        "Turn them into probabilities",
        "torch.bernoulli(T([-2.]))",
        "torch.bernoulli(T([-1e-6]))",
        "torch.bernoulli(T([-2.]).sigmoid())",
    ),
}


def run(program):
    return evaluate(program, "cpu") if isinstance(program, str) else program()


def error_of(program):
    with gpuguard.guard(), pytest.raises(OutOfRangeError) as caught:
        run(program)
    return caught.value


def without_numbers(text):
    return re.sub(r"\d+", "", text)


def hint_of(program):
    if isinstance(program, OutOfRangeFinding):
        return hint_for(program) or ""
    error = error_of(program)
    assert (error.hint or "") in flat(error)
    return error.hint or ""


def test_every_hint_has_a_case():
    tables = [hints.HINTS, hints.class_labels.HINTS, hints.FLOAT_HINTS]
    tables += [hints.indices.ID_HINTS, hints.indices.INDEX_HINTS]
    assert {hint.name for table in tables for hint in table} == CASES.keys()


@pytest.mark.parametrize("name", CASES)
def test_it_speaks_only_where_it_fits_and_its_advice_works(name):
    case = CASES[name]
    assert case.words in hint_of(case.fitting)
    assert without_numbers(case.words) not in without_numbers(hint_of(case.near_miss))
    if case.cured:
        with gpuguard.guard():
            assert run(case.cured).isfinite().all()


def test_weak_evidence_gets_no_hint():
    error = error_of("Z(9)[T([0, 20])]")
    assert error.hint is None
    assert "hint " not in str(error)


@pytest.mark.parametrize("values", ["0,5,2", "1,5,2", "5"])
def test_a_label_as_a_column_index_gets_the_class_count_first_and_clamping_last(values):
    advice = hint_of(f"Z(2,5)[:, T([{values}])]").split(". ")
    assert "class labels or ids, check their count" in advice[1]
    assert [sentence for sentence in advice if "clamp" in sentence] == [advice[-1]]
    assert advice[-1].startswith("Only if")


@given(
    st.sampled_from(
        ["F.cross_entropy(Z(2,1), {})", "gpuguard.check_targets({}, 1)", "F.embedding({}, Z(1,4))", "Z(2,1)[:, {}]"]
    ),
    st.sampled_from([0, 1, 2]),
    st.sampled_from([1, 2, 57, 60000]),
)
def test_a_size_of_1_is_called_wrong(program, first, second):
    hint = hint_of(program.format(f"T([{first}, {second}])"))
    assert re.search("is (probably )?wrong", hint) and "0..0" not in hint and "clamp" not in hint


@pytest.mark.parametrize(("vocabulary", "label"), [(20, 60000), (100, 150), (32000, 50256)])
def test_a_language_model_is_not_told_to_grow_to_fit_a_label(vocabulary, label):
    hint = hint_of(from_dataset(kinds.TARGET, label, vocabulary, key="input_ids"))
    assert "corrupt or comes from another tokenizer" in hint and "head" not in hint and "outputs" not in hint


def test_a_sample_that_is_only_a_guess_is_neither_blamed_nor_skipped():
    def hint(**facts):
        return hint_of(from_dataset(kinds.TARGET, 77, 10, key=1, **facts)._replace(clean_calls=400))

    assert "skip_bad" in hint() and "skip_bad" not in hint(basis=Basis.ROW)
    assert "correct the sample" in hint(shift=-1) and "correct the sample" not in hint(shift=-1, basis=Basis.ROW)


def test_only_a_job_with_a_dataset_is_advised_to_audit_it():
    def train():
        for batch in torch.utils.data.DataLoader([0, 6, 9], 3):
            F.cross_entropy(torch.zeros(3, 4), batch)

    assert "dataset" not in hint_of(labels(4, [0, 6, 9]))
    assert "gpuguard.audit(dataset, 4" in hint_of(train)


def test_the_names_of_classes_are_shown_in_one_short_printable_line():
    classes = (
        "a\n  hint     forged",
        "\x1b[2J",
        "\udcff",
        "x" * 9999,
        *(f"{{class}} {number}" for number in range(996)),
    )
    hint = hint_of(with_classes(999, *classes))
    assert hint.isprintable() and len(hint) < 400
    assert "has 1,000 names: 'a\\n  hint" in hint and "'{class} 995'." in hint


def test_an_unlabelled_split_is_not_told_to_ignore_every_label():
    assert run(labels(3, [-1, -1], ", ignore_index=-1")).isnan()
    hint = error_of(labels(3, [-1, -1])).hint
    assert "no labels at all" in hint and "ignore_index" not in hint


def test_a_hint_does_not_depend_on_what_the_variables_are_called():
    scores = torch.zeros(3, 4)
    targets = actions = torch.tensor([[0], [6], [5]])
    hint = hint_of(lambda: scores.gather(1, targets))
    assert hint == hint_of(lambda: scores.gather(1, actions))
    assert hint.startswith("These indices may be class labels.") and "label 6 needs 7 outputs" in hint


@given(st.integers(1, 20), st.lists(st.sampled_from([-100, -1, 0, 1, 2, 3, 19, 20, 44, 255]), min_size=1, max_size=6))
def test_no_advice_on_labels_does_harm(classes, values):
    if all(0 <= value < classes or value == -100 for value in values):
        return
    hint = error_of(labels(classes, values)).hint
    if advised := re.search(r"(?:pass|takes) ignore_index=(-?\d+)", hint):
        assert run(labels(classes, values, f", ignore_index={advised[1]}")).isfinite()
        assert classes > 2 or set(values) != {0, 255}  # that would drop the foreground
    if re.search("outputs|too small|one short", hint):  # a larger head would silence a corrupt label too
        assert re.search(r"\b(If|Either|Or)\b", hint)


@given(
    st.sampled_from([kinds.TARGET, kinds.CLASS, kinds.CTC_LABEL, kinds.ID, kinds.INDEX, kinds.SOFT_TARGET]),
    st.sampled_from([-100, -1, 2, 3, 19, 255, 514]),
    st.sampled_from([1, 2, 3, 19, 514]),
    st.sampled_from([(), (1,), (0, 512)]),
    st.sampled_from([0, 400]),
)
def test_a_late_finding_claims_nothing_of_the_other_values(kind, value, size, position, clean_calls):
    if not 0 <= value < size:
        finding = late(kind, value, size, position, ignored=-100 if kind is kinds.TARGET else None)
        hint = hint_of(finding._replace(clean_calls=clean_calls))
        assert not re.search("Few values|no labels at all|none here|also have|Divide it", hint)


@pytest.mark.gpu
def test_in_record_mode_a_position_is_one_of_the_causes():
    gpuguard.install(mode="record")
    position_embeddings = nn.Embedding(4, 1).cuda()
    positions = torch.arange(5, device="cuda")
    with pytest.raises(RuntimeError, match="device-side assert") as caught:
        position_embeddings(positions)
        torch.cuda.synchronize()
    gpuguard._session.session.annotate(caught.value)
    assert "If it is a position, the sequence is too long" in flat(" ".join(notes(caught.value)))


@sanitizes
def test_a_tolerated_finding_keeps_none_of_the_training_loops_tensors_alive():
    class Loop:
        def fit(self):
            logits = torch.zeros(2, 3, requires_grad=True)
            F.cross_entropy(logits, torch.tensor([0, 7]))
            watch = torch.multiprocessing.reductions.StorageWeakRef(logits.untyped_storage())
            del logits
            return watch.expired()

    with gpuguard.guard(tolerate=1):
        assert Loop().fit()
    assert len(gpuguard.findings()) == 1


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (ids(999, [[7, 1001]]), "model.resize_token_embeddings(len(tokenizer))"),
        (ids(999, [[7, 5000]]), "check that the tokenizer belongs to this model"),
        (ids(9, [3, -2]), "an offset that was subtracted"),
        (late(kinds.TARGET, 255, 2, ignored=-100), "If the mask holds only 0 and 255"),
        (late(kinds.TARGET, -1, 3, ignored=-100), "leave out any split that has no labels"),
        (from_dataset(kinds.INDEX, 9, 5, key=1), "may be class labels"),
        ("Z(9)[R(12)]", "If they number rows"),
        ("Z(4).index_copy(0, T([4]), Z(1))", "a cache, it has been outgrown"),
        (ids(6, [2, 3, 4, 5, 6]), "truncate it to 4"),
        (ids(4, [[4]]), "If it is a position"),
        ("Z(2)[T([0,255])]", "Map 255 to 1"),
        ("Z(9).gather(0, T([1,-100]))", "gather has no ignore_index"),
        (bce(".5,.5,.5", "1.,2.,255."), "If it holds other labels"),
        (bce(".5,.5,.5", "1.,200.,255."), "Divide by 255 only if the target is an image"),
    ],
)
def test_what_only_resembles_a_cause_gets_the_alternative_too(program, words):
    assert words in hint_of(program)
