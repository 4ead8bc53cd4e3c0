"""Each hint has an input where it must speak, a near miss where it must not, and mostly a cure that follows it."""

import math
import re
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from cases import evaluate
from helpers import caught_warnings, flat, mends, notes
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import gpuguard
from gpuguard import OutOfRangeError
from gpuguard._ranges import surroundings as evidence
from gpuguard._ranges.hints import HINTS, hint_for
from gpuguard._report import format as message
from gpuguard._report import kinds as roles
from gpuguard._report.out_of_range import Finding, Place, Site


class Case(NamedTuple):
    fitting: object  # source text or a function
    near_miss: object
    cured: object = None  # the same program with the advice followed


def labels(classes, values, options=""):
    return f"F.cross_entropy(Z(1,{classes},{len(values)}), T([{values}]){options})"


def after_clean_batches(classes, values):
    def train():
        for batch in [[0] * len(values)] * 9 + [values]:
            loss = F.cross_entropy(torch.zeros(len(batch), classes), torch.tensor(batch))
        return loss

    return train


def ids(rows, values):
    return f"F.embedding(T({values}), Z({rows},1))"


class Tables(nn.ModuleDict):
    def forward(self, name, values):
        return self[name](torch.tensor(values))


def table(name, rows, values):
    return lambda: Tables({name: nn.Embedding(rows, 1)})(name, values)


def margin(values):
    return f"F.multi_margin_loss(Z({len(values)},5), T({values}))"


def ctc(classes, values):
    return f"F.ctc_loss(Z(6,1,{classes}).log_softmax(-1), T([{values}]), [6], [{len(values)}])"


def bce(input, target):
    return f"F.binary_cross_entropy(T([{input}]), T([{target}]))"


def neighbours(edges):
    edge_index = torch.tensor(edges)
    return lambda: torch.zeros(3, 2)[edge_index[0]]


def unpool(options=""):
    return f"F.max_unpool2d(*F.max_pool2d(R(25.).view(1,5,5), 2, return_indices=True), 2{options})"


class Sampler(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.inner, self.head = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
        nn.init.constant_(self.inner.weight, scale)
        nn.init.constant_(self.head.weight, scale)

    def forward(self, x):
        return self.head(self.inner(x.to(self.head.weight.dtype))).float().softmax(-1)

    def sample(self, first=1.0):
        return torch.multinomial(self(torch.tensor([first, 1.0], device=self.head.weight.device)), 1)


def sample(scale=1.0, dtype=torch.float32, first=1.0):
    return lambda: Sampler(scale).to(dtype).sample(first)


def late(role, value, size, position=(1,), op="op", filename="train.py", ignored=None):
    shape = tuple(each + 1 for each in position)
    return Finding(Site(op, Place(filename, 1, "f")), role, value, position, shape, 0, size - 1, ignored)


CASES = {
    "garbage": Case(labels(5, [0, 2**40]), labels(5, [0, 9000])),
    # Labels
    "perhaps a binary mask": Case(
        late(roles.TARGET, 255, 2, ignored=-100), late(roles.TARGET, 255, 3, ignored=-100), labels(2, [0, 1])
    ),
    "binary mask, one channel": Case(labels(1, [0, 255]), labels(2, [0, 255]), labels(2, [0, 1])),
    "binary mask": Case(labels(2, [0, 255]), labels(2, [0, 1, 255]), labels(2, [0, 1])),
    "interpolated mask": Case(labels(2, [0, 131, 255]), labels(19, [0, 3, 19, 255])),
    "void and more": Case(labels(19, [0, 33, 255]), labels(19, [0, 33, 34])),
    "signs": Case(labels(2, [1, -1]), labels(2, [0, 1, -1]), labels(2, [1, 0])),
    "unlabelled": Case(labels(3, [-1, -1, -1]), labels(3, [-1, 2, -1])),
    "perhaps unlabelled": Case(late(roles.TARGET, -1, 3, ignored=-100), labels(3, [-1, 2, -1])),
    "two markers": Case(labels(5, [1, -100, 255]), labels(5, [1, 255]), labels(5, [1, -100, -100])),
    "marker or shift": Case(labels(3, [-1, 0, 1]), labels(3, [-1, 0, 2]), labels(3, [0, 1, 2])),
    "void": Case(labels(19, [0, 7, 255]), labels(254, [0, 255]), labels(19, [0, 7, 255], ", ignore_index=255")),
    "other marker": Case(labels(5, [1, -100], ", ignore_index=-1"), labels(5, [1, -7]), labels(5, [1, -100])),
    "marker without ignore_index": Case(margin([1, -100]), labels(5, [4, -1]), margin([1, 0])),
    "negative": Case(labels(5, [1, -7]), labels(5, [1, 7])),
    "few after clean batches": Case(after_clean_batches(3, [0, 7]), labels(3, [0, 7])),
    "after clean batches": Case(after_clean_batches(3, [3, 3]), labels(3, [3, 3]), after_clean_batches(4, [3, 3])),
    "outlier": Case(labels(3, [0, 1, 2] * 50 + [3]), labels(5, [1, 44, 45])),
    "no room for the blank": Case(ctc(4, [1, 4]), ctc(4, [1, 9]), ctc(5, [1, 4])),
    "one short": Case(labels(3, [0, 3]), labels(3, [0, 3, 4]), labels(4, [0, 3])),
    "labels from 1": Case(labels(3, [1, 2, 3]), labels(3, [0, 2, 3]), labels(3, [0, 1, 2])),
    "class count": Case(labels(4, [0, 6, 9]), labels(4, [0, -6]), labels(10, [0, 6, 9])),
    # Ids
    "labels as input": Case(ids(9, [3, -100]), ids(9, [3, -99])),
    "negative padding": Case(ids(9, [3, -1]), ids(9, [3, -2]), ids(10, [3, 9])),
    "negative id": Case(ids(9, [3, -2]), ids(9, [3, 20])),
    "token types": Case(ids(1, [0, 0, 1]), table("shop", 1, [0, 0, 1]), ids(1, [0, 0, 0])),
    "offset positions": Case(ids(6, [2, 3, 4, 5, 6]), ids(6, [2, 4, 3, 5, 6]), ids(6, [2, 3, 4, 5])),
    "positions": Case(table("wpe", 4, [[4]]), table("pos_embedding", 4, [[2, 0, 1, 4]]), table("wpe", 4, [[3]])),
    "perhaps positions": Case(table("wpe", 3, [[0, 0, 0, 1, 2, 3]]), table("wpe", 3, [[0, 1, 2, 3]])),
    "counting ids": Case(ids(4, [0, 1, 2, 3, 4]), table("wte", 4, [0, 1, 2, 3, 4]), ids(4, [0, 1, 2, 3])),
    "added tokens": Case(table("wte", 999, [7, 1001]), table("shop", 999, [7, 1001]), table("wte", 1002, [7, 1001])),
    "larger vocabulary": Case(table("embed_tokens", 40, [3, 57]), table("embed_tokens", 40, [3, 40])),
    "tokens or codes": Case(table("embedding", 40, [[3, 57]]), table("shop", 40, [[3, 57]]), ids(58, [[3, 57]])),
    "codes from 1": Case(
        table("shop", 451, [17, 1, 451]), table("shop", 451, [0, 451]), table("shop", 452, [17, 1, 451])
    ),
    "unseen category": Case(table("shop", 451, [0, 451]), table("shop", 451, [0, 900]), table("shop", 452, [0, 451])),
    "raw codes": Case(ids(40, [3, 57]), ids(40, [3, 41]), ids(58, [3, 57])),
    # Indices
    "pooling": Case(unpool(), "Z(4)[T([18])]", unpool(", output_size=(5,5)")),
    "edge list": Case(neighbours([[1, 3], [2, 1]]), "Z(3,2)[T([1,3])]", neighbours([[0, 2], [1, 0]])),
    "perhaps an edge list": Case(late(roles.INDEX, 7, 4, filename="torch_geometric/a.py"), late(roles.INDEX, 7, 4)),
    "full cache": Case("Z(4).index_copy(0, T([4]), Z(1))", "Z(4).index_copy(0, T([9]), Z(1))"),
    "indices as offset positions": Case("Z(9).gather(0, R(8)+2)", "Z(4).gather(0, R(3)+2)", "Z(9).gather(0, R(7)+2)"),
    "indices as positions": Case("Z(9)[R(12)]", "Z(9)[R(12).flip(0)]", "Z(9)[R(9)]"),
    "binary mask as indices": Case("Z(2)[T([0,255])]", "Z(2)[T([0,1,255])]", "Z(2)[T([0,1])]"),
    "void label as an index": Case("Z(9).gather(0, T([1,-100]))", "Z(254)[T([255])]", "Z(9).gather(0, T([1,0]))"),
    "no wrapping": Case("Z(3).gather(0, T([-1]))", "Z(3)[T([-4])]", "Z(3).gather(0, T([-1]) + 3)"),
    "one channel": Case("Z(1).gather(0, T([0,1]))", "Z(1).gather(0, T([0,5]))", "Z(2).gather(0, T([0,1]))"),
    "two-class table": Case("Z(2).gather(0, T([0,4]))", "Z(3).gather(0, T([0,4]))", "Z(5).gather(0, T([0,4]))"),
    "indices from 1": Case("Z(3)[T([1,3])]", "Z(13)[T([1,13,6])]", "Z(3)[T([1,3]) - 1]"),
    "one past the end": Case("Z(13)[T([1,13,6])]", "Z(13)[T([1,14,6])]", "Z(13)[T([1,13,6]).clamp(max=12)]"),
    "perhaps labels": Case("Z(3).gather(0, T([0,4]))", "Z(3)[T([0,4])]", "Z(5).gather(0, T([0,4]))"),
    # Probabilities
    "all filtered": Case("torch.multinomial(Z(2), 1)", "torch.multinomial(T([0,nan]), 1)"),
    "missing target": Case(bce(0.5, "nan"), bce("nan", 0.0)),
    "broken parameter": Case(sample(1e5, torch.float16), sample(300, torch.float16), sample(1e5)),
    "float16": Case(sample(300, torch.float16), sample(1, torch.bfloat16, math.nan), sample(300, torch.bfloat16)),
    "nan in forward": Case(sample(first=math.nan), sample(math.nan), sample()),
    "nan": Case(bce("nan", 0.0), bce(2.0, 0.0)),
    "overflow": Case(
        "torch.multinomial(T([2.,150]).exp(), 1)",
        "torch.multinomial(T([1,-inf]), 1)",
        "torch.multinomial(T([2.,150]).softmax(0), 1)",
    ),
    "logits in a loss": Case(bce(3.1, 0.0), bce(1.0001, 0.0), "F.binary_cross_entropy_with_logits(T([3.1]), Z(1))"),
    "void or unscaled mask": Case(bce(".5,.5", "1.,255."), bce(".5,.5", "0.,255."), bce(0.5, 1.0)),
    "unscaled mask": Case(bce(".5,.5", "0.,255."), bce(0.5, 2.0), bce(".5,.5", "0.,255/255")),
    "logits in sampling": Case(
        "torch.bernoulli(T([-2.]))", "torch.bernoulli(T([-1e-6]))", "torch.bernoulli(T([-2.]).sigmoid())"
    ),
}


def run(program):
    return evaluate(program, "cpu") if isinstance(program, str) else program()


def error_of(program):
    with gpuguard.guard(), pytest.raises(OutOfRangeError) as caught:
        run(program)
    return caught.value


def row_of(program):
    if isinstance(program, Finding):
        assert "{" not in (message.hint(program) or "")
        return getattr(hint_for(program), "name", None)
    rows = []
    message.hint_for = lambda found: rows.append(hint_for(found)) or rows[-1]
    error = error_of(program)
    assert (error.hint or "") in flat(error)
    return rows[-1] and rows[-1].name


@pytest.mark.parametrize("name", [hint.name for hint in HINTS])
def test_it_speaks_only_where_it_fits_and_its_advice_works(name):
    case = CASES[name]
    assert row_of(case.fitting) == name
    assert row_of(case.near_miss) != name
    if case.cured:
        with gpuguard.guard():
            assert run(case.cured).isfinite().all()


def test_weak_evidence_gets_no_hint():
    error = error_of("Z(9)[T([0, 20])]")
    assert error.hint is None
    assert "hint " not in str(error)


def test_the_audit_that_a_hint_names_tells_one_bad_sample_from_a_missing_class():
    def follow(dataset):
        def train():
            for x, target in torch.utils.data.DataLoader(dataset, batch_size=10):
                F.cross_entropy(x, target, ignore_index=255)

        with gpuguard.guard(samples=False), pytest.raises(OutOfRangeError) as caught:
            train()
        call = re.search(r"gpuguard\.audit\(.*?\)", str(caught.value))[0]  # as it is printed, on one line
        return caught.value.hint, flat(eval(call, {"gpuguard": gpuguard, "dataset": dataset}))

    hint, report = follow([(torch.zeros(3), 7 if row == 417 else row % 3) for row in range(500)])
    assert hint == (
        "Few values are bad and 41 earlier batches were clean, so look at this sample first. If 7 is a real class, "
        "the head is too small. gpuguard.audit(dataset, 3, ignore_index=255) tells which."
    )
    assert "dataset[417]" in report and "look corrupt" in report
    hint, report = follow([(torch.zeros(3), row // 100) for row in range(400)])  # sorted by class
    assert "comes late" in hint and "needs num_classes=4" in report


def test_an_unlabelled_split_is_not_told_to_ignore_every_label():
    assert run(labels(3, [-1, -1], ", ignore_index=-1")).isnan()
    hint = error_of(labels(3, [-1, -1])).hint
    assert "no labels at all" in hint and "ignore_index" not in hint


def test_a_gather_by_label_gets_a_labels_hint_and_others_do_not():
    scores, targets = torch.zeros(3, 4), torch.tensor([[0], [6], [5]])
    target_net, actions = (lambda: scores), targets
    assert "label 6 needs 7 outputs" in error_of(lambda: scores.gather(dim=-1, index=targets)).hint
    assert "label 6 needs 7 outputs" in error_of(lambda: torch.gather(scores, 1, targets.long())).hint
    assert error_of(lambda: target_net().gather(1, actions)).hint.startswith("If the indices are")
    assert error_of(lambda: scores.long().scatter(1, actions, targets)).hint.startswith("If the indices are")


@given(st.integers(1, 20), st.lists(st.sampled_from([-100, -1, 0, 1, 2, 3, 19, 20, 44, 255]), min_size=1, max_size=6))
def test_no_advice_on_labels_does_harm(classes, values):
    if all(0 <= value < classes or value == -100 for value in values):
        return
    hint = error_of(labels(classes, values)).hint
    if advised := re.search(r"(?:pass|takes) ignore_index=(-?\d+)", hint):
        assert run(labels(classes, values, f", ignore_index={advised[1]}")).isfinite()
        assert classes > 2 or set(values) != {0, 255}  # that would drop the foreground
    if re.search("outputs|too small|one short", hint):  # a larger head would silence a corrupt label too
        assert "gpuguard.audit(" in hint and re.search(r"\b(If|Either|Or)\b", hint)


@given(
    st.sampled_from([roles.TARGET, roles.CLASS, roles.CTC_LABEL, roles.ID, roles.INDEX, roles.SOFT_TARGET]),
    st.sampled_from([-100, -1, 2, 3, 19, 255, 514]),
    st.sampled_from([1, 2, 3, 19, 514]),
    st.sampled_from([(), (1,), (0, 512)]),
    st.sampled_from([0, 400]),
)
def test_a_late_finding_claims_nothing_of_the_other_values(role, value, size, position, clean_calls):
    if not 0 <= value < size:
        found = late(role, value, size, position, ignored=-100 if role is roles.TARGET else None)
        hint = message.hint(found._replace(clean_calls=clean_calls)) or ""
        assert not re.search("Few|no labels at all|none here|also has|This looks like a binary|Divide it", hint)


@pytest.mark.gpu
def test_in_record_mode_the_line_still_names_the_table():
    gpuguard.install(mode="record")
    position_embeddings = nn.Embedding(4, 1).cuda()
    positions = torch.arange(5, device="cuda")
    with pytest.raises(RuntimeError, match="device-side assert") as caught:
        position_embeddings(positions)
        torch.cuda.synchronize()
    gpuguard._session.session.annotate(caught.value)
    assert "longer than this position table" in flat(notes(caught.value))


# The model's state


def test_a_broken_parameter_is_named(device):
    model = Sampler().to(device)
    model.head.weight.data[1, 0] = math.nan
    error = error_of(model.sample)
    assert error.hint.startswith("In Sampler, which runs in float32, head.weight is already not finite.")
    assert "  module   Sampler\n" in str(error)


def test_a_model_that_has_returned_is_found_among_the_callers_variables():
    critic, actor = Sampler(), Sampler(math.inf)

    def step(x):
        return critic(x), torch.multinomial(actor(x), 1)

    assert "In actor, which runs in float32, inner.weight is" in error_of(lambda: step(torch.ones(2))).hint
    actor = Sampler().half()  # now either could have made the NaN
    assert error_of(lambda: step(torch.full([2], math.nan))).hint.startswith("The NaN comes from upstream")


def test_autocast_counts_as_float16():
    with torch.autocast("cpu", torch.float16):
        assert "runs in float16, which overflows" in error_of(sample(300)).hint


def test_parameters_that_cannot_be_read_are_not_called_finite():
    model = Sampler(300).half()
    assert "its parameters are finite" in error_of(model.sample).hint
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    assert "its parameters are finite" in error_of(model.sample).hint
    model.sharded = nn.Parameter(torch.zeros(2**20))
    model.sharded.untyped_storage().resize_(0)  # as FSDP does between uses
    model.lazy, model.offloaded = nn.LazyLinear(1), nn.Linear(1, 1, device="meta")
    hint = error_of(model.sample).hint
    assert "float16" in hint and "finite" not in hint


def test_a_correct_program_gathers_no_evidence_and_a_fault_there_costs_only_detail(monkeypatch, request):
    request.node.add_marker("faults")
    monkeypatch.setattr(evidence, "_models", None)
    with caught_warnings() as texts, gpuguard.guard():
        sample()()
    assert texts == []
    with caught_warnings() as texts:
        assert error_of(sample(math.nan)).hint.startswith("The NaN comes from upstream")
    assert len(texts) == 1


@mends
def test_a_tolerated_finding_keeps_none_of_the_training_loops_tensors_alive():
    class Loop:
        def fit(self):
            logits = torch.zeros(2, 3, requires_grad=True)
            F.cross_entropy(logits, torch.tensor([0, 7]))
            watch = torch.multiprocessing.reductions.StorageWeakRef(logits.untyped_storage())
            del logits
            return watch.expired()

    with caught_warnings() as texts, gpuguard.guard(tolerate=1):
        assert Loop().fit()
    assert len(texts) == 1


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (table("pos_emb", 17, [[17, 9, 1, 4]]), "If it holds coordinates or tags"),
        (bce(".5,.5,.5", "1.,2.,255."), "If it holds labels"),
        (bce(".5,.5,.5", "1.,200.,255."), "looks like an image"),
    ],
)
def test_what_only_resembles_a_cause_gets_the_alternative_too(program, words):
    with gpuguard.guard(), pytest.raises(OutOfRangeError) as caught:
        run(program)
    assert words in caught.value.hint
