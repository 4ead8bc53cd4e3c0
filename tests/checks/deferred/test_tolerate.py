"""tolerate=N: the bad targets of N samples are ignored, and each is reported."""

import contextlib
import multiprocessing
import re

import pytest
import torch
import torch.nn.functional as F
from helpers import flat, notes, python, sanitizes
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset, default_collate
from torch.utils.flop_counter import FlopCounterMode

import gpuguard
from gpuguard import OutOfRangeError
from gpuguard._explain.markers import SUMMARY
from gpuguard._session import session

everywhere = pytest.mark.parametrize("mode", ["strict", "deferred"])


@contextlib.contextmanager
def tolerated():
    """Yields a list that holds, after the block, the messages of the findings that it added."""
    texts, earlier = [], len(gpuguard.findings())
    yield texts
    texts += [finding.message for finding in gpuguard.findings()[earlier:] if finding.outcome == "tolerated"]


def step(device, targets, wrap=lambda loss, x: loss(x), **options):
    """The loss and its gradient."""
    target = torch.as_tensor(targets, device=device)
    shape = (target.shape[0], 3, *target.shape[1:])
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
    loss = wrap(lambda x: F.cross_entropy(x, target, **options).sum(), x)
    loss.backward()
    assert torch.equal(target.cpu(), torch.as_tensor(targets))
    return loss.item(), x.grad.tolist()


@everywhere
@sanitizes
def test_the_gradients_are_those_with_the_targets_ignored(device, mode):
    gpuguard.install(mode=mode, tolerate=1000)

    @settings(max_examples=25)
    @given(
        st.lists(st.sampled_from([0, 1, 2, 3, -1, -100, 255, 2**40]), min_size=3, max_size=3),
        st.sampled_from([(4,), (2, 2), (1, 2, 2)]),
        st.sampled_from([-100, 255, 0]),
        st.sampled_from(["mean", "none"]),
        st.sampled_from([0.0, 0.1]),
        st.sampled_from([None, [1.0, 2.0, 4.0]]),
    )
    def check(values, shape, ignored, reduction, smoothing, weight):
        targets = torch.tensor([1, *values]).view(shape)
        bad = ((targets < 0) | (targets > 2)) & (targets != ignored)
        options = {"ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}
        options["weight"] = weight and torch.tensor(weight, device=device)
        with tolerated() as texts:
            assert step(device, targets, **options) == step(device, targets.masked_fill(bad, ignored), **options)
        assert len(texts) == bad.any()

    check()


@everywhere
@sanitizes
def test_each_finding_is_numbered_and_whole_and_then_it_raises(device, mode):
    gpuguard.install(mode=mode, tolerate=2)
    with tolerated() as texts:
        for targets in ([0, 7], [0, 1], [0, 7]):
            step(device, targets)
    for number, text in enumerate(texts, 1):
        assert text.startswith(f"tolerated bad targets ({number} of 2): cross_entropy got target 7")
        assert "1 of 2 values is bad: target[1]" in text
        assert "test_tolerate.py" in text
    assert len(texts) == 2
    assert "tolerated 2 of 2" in gpuguard.status().guards["checks"].reason
    with pytest.raises(OutOfRangeError, match="limit of tolerate=2 is used up"):
        step(device, [0, 7])
    step(device, [0, 1])


@everywhere
@sanitizes
def test_a_recomputation_is_sanitized_and_not_counted(device, mode):
    def checkpointed(reentrant, inner=lambda loss, x: loss(x)):
        return lambda loss, x: checkpoint(inner, loss, x, use_reentrant=reentrant)

    expected = step(device, [0, -100])
    gpuguard.install(mode=mode, tolerate=3)
    for wrap in (checkpointed(True), checkpointed(False), checkpointed(True, checkpointed(True))):
        with tolerated() as texts:
            assert step(device, [0, 7], wrap) == expected
        assert sum("tolerated bad targets" in text for text in texts) == 1


@everywhere
@sanitizes
def test_a_recomputation_matches_its_first_run_under_a_mode_that_starts_in_backward(device, mode):
    def gradient(labels, dtype=torch.int64, forward=contextlib.nullcontext):
        x = torch.zeros(2, 3, device=device, requires_grad=True)
        with forward():
            loss = checkpoint(F.cross_entropy, x, torch.tensor(labels, dtype=dtype).to(device), use_reentrant=False)
        with FlopCounterMode(display=False):
            loss.backward()
        return x.grad.tolist()

    clean, ignored = gradient([0, 2]), gradient([0, -100])
    gpuguard.install(mode=mode, tolerate=1)
    with tolerated():
        assert gradient([0, 7]) == ignored
    assert gradient([0, 2], torch.uint8) == clean  # its deferred copy is wider
    assert gradient([0, 2], torch.uint8, lambda: FlopCounterMode(display=False)) == clean


@everywhere
@sanitizes
def test_a_transform_that_has_saved_the_original_gets_no_copy(device, mode):
    x, bad = torch.zeros(2, 3, 1, 2, device=device), torch.tensor([[[1, 3]], [[1, 1]]], device=device)
    gpuguard.install(mode=mode, tolerate=5)
    for loss, why in (
        (lambda x: F.cross_entropy(x, bad, reduction="none").sum(), "torch.func"),
        (lambda x: F.nll_loss(x[:, :, 0, 0], bad[0, 0]), "torch.func"),
        (lambda x: F.embedding(bad, x.flatten(1)).sum(), "a real row"),
    ):
        for transform in (torch.func.grad, lambda f: torch.func.grad(lambda x: torch.func.grad(f)(x).sum())):
            with pytest.raises(OutOfRangeError) as caught:
                transform(loss)(x)
            assert why in flat(caught.value).partition("It was not tolerated, because")[2]
    with tolerated() as texts:
        step(device, [0, 7])
    assert "(1 of 5)" in texts[0]


@everywhere
def test_where_it_still_raises_it_says_why(device, mode):
    def ids():
        F.embedding(torch.tensor([5], device=device), x).sum().backward()

    def metric():
        with torch.no_grad():
            F.cross_entropy(x, torch.tensor([0, 7], device=device))

    class Custom(torch.autograd.Function):  # as compiled code runs, too
        @staticmethod
        def forward(ctx, x):
            return F.cross_entropy(x, torch.tensor([0, 7], device=device))

    x = torch.zeros(2, 3, device=device, requires_grad=True)
    gpuguard.install(mode=mode, tolerate=5)
    for action, why in (
        (ids, "would train a real row"),
        (metric, "a metric would change in silence"),
        (torch.inference_mode()(metric), "a metric would change in silence"),
        (lambda: Custom.apply(x), "custom autograd functions"),
        (lambda: step(device, [7, -100]), "no valid target is left"),
        (lambda: F.multi_margin_loss(x, torch.tensor([0, 7], device=device)), "only the class targets"),
    ):
        with pytest.raises(OutOfRangeError) as caught:
            action()
        assert why in flat(caught.value).partition("It was not tolerated, because")[2]
    assert "tolerated 0 of 5" in gpuguard.status().guards["checks"].reason


@everywhere
@sanitizes
def test_uint8_targets(device, mode):
    expected = step(device, [1, -100])
    gpuguard.install(mode=mode, tolerate=1)
    with tolerated():
        assert step(device, torch.tensor([1, 200], dtype=torch.uint8)) == expected


@sanitizes
def test_it_is_printed_and_never_raised_even_when_warnings_are_errors():
    program = """
        import warnings; warnings.simplefilter("error", __import__("gpuguard").GuardWarning)
        import gpuguard.auto, torch
        for _ in range(2):
            torch.nn.functional.cross_entropy(torch.zeros(2, 3, requires_grad=True), torch.tensor([0, 7])).backward()
    """
    stderr = python(program, env={"GPUGUARD_TOLERATE": 2}).stderr
    assert "(1 of 2)" in stderr
    assert "(2 of 2)" in stderr


@sanitizes
def test_a_scope_tolerates_nothing_unless_it_says_so(monkeypatch):
    monkeypatch.setenv("GPUGUARD_TOLERATE", "9")
    gpuguard.install()
    with gpuguard.guard(), pytest.raises(OutOfRangeError):
        step("cpu", [0, 7])
    with gpuguard.guard(tolerate=1), tolerated() as texts:
        step("cpu", [0, 7])
    assert len(texts) == 1


@pytest.mark.parametrize("value", [-1, 1.5, 2.0, True, "some", None])
def test_a_bad_value_is_refused(value):
    with pytest.raises(ValueError, match="a whole number, 0 or more"):
        gpuguard.install(tolerate=value)


def test_record_mode_refuses_it():
    with pytest.raises(ValueError, match="Use mode='deferred'"):
        gpuguard.install(mode="record", tolerate=1)
    assert gpuguard.status().guards["checks"].state == "off"


def train(labels, device="cpu", epochs=1, batch_size=4, prepare=lambda labels: labels, **options):
    """The messages of a job with three classes."""
    dataset = TensorDataset(torch.randn(len(labels), 2), torch.as_tensor(labels))
    loader = DataLoader(dataset, batch_size, generator=torch.Generator().manual_seed(0), **options)
    return train_on([loader] * epochs, device, prepare)


def train_on(loaders, device="cpu", prepare=lambda labels: labels):
    with tolerated() as texts:
        for loader in loaders:
            for _, batch in loader:
                target = prepare(batch).to(device)
                x = torch.zeros(len(target), 3, *target.shape[1:], device=device, requires_grad=True)
                F.cross_entropy(x, target).backward()
    return texts


def labels_with(bad, count=24):
    return [bad.get(index, index * index // 5 % 3) for index in range(count)]


def named(texts):
    rows = [line for text in texts for line in text.splitlines() if line.startswith("  sample")]
    return [int(index) for row in rows for index in re.findall(r"dataset\[(\d+)\]", row)]


def count():
    return gpuguard.status().guards["checks"].reason.partition("tolerated ")[2]


@everywhere
@sanitizes
def test_a_known_sample_is_charged_and_named_once_in_thirty_epochs(device, mode):
    gpuguard.install(mode=mode, tolerate=2)
    texts = train(labels_with({3: 7, 17: 7}), device, epochs=30, batch_size=8, shuffle=True)
    assert sorted(named(texts)) == [3, 17]
    assert count() == "2 of 2"


def in_memory(labels):
    return TensorDataset(torch.zeros(len(labels), 2), torch.tensor(labels))


def with_files(labels, name="images/{}.png"):
    return [(name.format(index), label) for index, label in enumerate(labels)]


@sanitizes
@pytest.mark.parametrize(("name", "charged"), [("images/{}.png", "2 of 9"), ("shard.tar", "6 of 9")])
def test_a_streams_sample_is_charged_once_only_if_its_file_is_its_own(name, charged):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(with_files(labels_with({3: 7, 17: 9}), name))

    gpuguard.install(tolerate=9)
    train_on([DataLoader(Stream(), 8)] * 3)
    assert count() == charged


def halves(dataset):
    return [Subset(dataset, range(12)), Subset(dataset, range(12, 24))]


def shuffled(dataset):
    return Subset(dataset, torch.randperm(len(dataset)))


@everywhere
@sanitizes
@pytest.mark.parametrize(
    ("build", "rebuild"),
    [
        (in_memory, shuffled),
        (in_memory, lambda dataset: shuffled(ConcatDataset([in_memory([0, 1, 2]), dataset]))),
        (with_files, list),
        (with_files, lambda dataset: shuffled(list(dataset))),
    ],
    ids=["a new subset", "a new mixture", "loaded again", "loaded again and split"],
)
def test_a_sample_is_charged_once_when_each_epoch_has_a_new_dataset(device, mode, build, rebuild):
    torch.manual_seed(0)
    dataset = build(labels_with({3: 7, 17: 9}))
    loaders = [DataLoader(rebuild(dataset), 8) for _ in range(10)]
    gpuguard.install(mode=mode, tolerate=2)
    assert len(named(train_on(loaders, device))) == 2
    assert count() == "2 of 2"


@sanitizes
@pytest.mark.parametrize(
    "datasets",
    [
        lambda labels: halves(in_memory(labels)),
        lambda labels: [in_memory(labels[:12]), in_memory(labels[12:])],
        lambda labels: [with_files(labels[:12], "day/{}.png"), with_files(labels[12:], "night/{}.png")],
        lambda labels: [with_files(labels, "all.h5")],
    ],
    ids=["two subsets", "two datasets", "two folders", "one file"],
)
def test_samples_that_share_an_index_or_a_file_are_each_charged(datasets):
    gpuguard.install(tolerate=5)
    train_on(DataLoader(dataset, 6) for dataset in datasets(labels_with({3: 7, 15: 9})))
    assert count() == "2 of 5"


@sanitizes
def test_each_bad_sample_is_charged_once_however_the_batches_fall():
    @settings(max_examples=12)
    @given(
        st.dictionaries(st.integers(0, 23), st.sampled_from([3, 7, -1]), min_size=1, max_size=4),
        st.sampled_from([None, lambda samples: default_collate(samples)]),
    )
    def check(bad, collate):
        gpuguard.install(tolerate=len(bad))
        texts = train(labels_with(bad), epochs=4, batch_size=12, shuffle=True, collate_fn=collate)
        assert set(named(texts)) == set(bad)
        assert count() == f"{len(bad)} of {len(bad)}"

    check()


@sanitizes
@pytest.mark.parametrize("value", [7, 9])
def test_a_new_bad_sample_behind_a_known_one_is_named_and_charged(value):
    masks = torch.randint(3, (8, 24, 24), generator=torch.Generator().manual_seed(0))
    masks[:, 0] = 255  # The loop maps this to ignore_index, so it makes no sample bad.
    masks[1, 4:] = 7
    masks[6, 9, 9] = value
    options = {
        "batch_size": 1,
        "batch_sampler": [[0, 1, 2], [1, 5, 6], [6, 1, 3]],
        "prepare": lambda masks: masks.masked_fill(masks == 255, -100),
    }
    gpuguard.install(tolerate=2)
    first, second = train(masks, **options)
    assert named([first]) == [1]
    assert "(2 of 2)" in second
    assert named([second]) == [6]
    gpuguard.install(tolerate=1)
    with pytest.raises(OutOfRangeError, match="is used up"):
        train(masks, **options)


@sanitizes
def test_a_wrong_class_count_ends_even_a_job_of_one_batch():
    gpuguard.install(tolerate=10)
    with pytest.raises(OutOfRangeError, match="tolerate=10 is used up"):
        train([0, 1, 2, 3] * 16, batch_size=64, epochs=11)


@sanitizes
def test_a_batch_whose_samples_exceed_the_limit_raises_even_if_it_is_the_first():
    gpuguard.install(tolerate=2)
    with pytest.raises(OutOfRangeError, match="tolerate=2 is used up"):
        train(labels_with({0: 7, 1: 7, 2: 9}), batch_size=12)
    assert count() == "0 of 2"


@everywhere
@sanitizes
def test_each_sample_is_a_finding_with_its_own_facts(device, mode):
    gpuguard.install(mode=mode, tolerate=3)
    train_on([DataLoader(with_files(labels_with({13: 7, 14: 9, 20: 8})), 8)] * 2, device)
    assert [(each.outcome, each.sample, each.source, each.value, each.step) for each in gpuguard.findings()] == [
        ("tolerated", 13, "images/13.png", 7, 2),
        ("tolerated", 14, "images/14.png", None, 2),
        ("tolerated", 20, "images/20.png", 8, 3),
    ]


@sanitizes
def test_without_the_record_of_samples_each_call_counts():
    gpuguard.install(tolerate=10, samples=False)
    assert len(train(labels_with({3: 7}), epochs=3)) == 3
    assert count() == "3 of 10"


@sanitizes
def test_each_install_and_each_scope_has_its_own_count():
    with tolerated() as texts:
        for _ in range(2):
            gpuguard.install(tolerate=2)
            step("cpu", [0, 7])
        for tolerate in (1, 1, 0):
            with gpuguard.guard(tolerate=tolerate):
                step("cpu", [0, 7 if tolerate else 1])
        step("cpu", [0, 7])
    numbers = [re.search(r"\d of \d", text)[0] for text in texts]
    assert numbers == ["1 of 2", "1 of 2", "1 of 1", "1 of 1", "2 of 2"]
    with pytest.raises(OutOfRangeError, match="is used up"):
        step("cpu", [0, 7])


@everywhere
@sanitizes
def test_a_child_that_multiprocessing_forks_prints_its_own_bounded_summary(device, mode, capfd):
    def child():
        torch.set_num_threads(1)  # A forked child hangs in OpenMP if its parent has used several threads.
        train(labels_with({3: 7}), device, epochs=3)
        with tolerated():
            for value in range(10, 40):
                step(device, [0, value])
            # In deferred mode, this is only found as the process ends.
            F.cross_entropy(torch.zeros(2, 3, device=device, requires_grad=True), torch.tensor([0, 10], device=device))

    gpuguard.install(mode=mode, tolerate=100)
    with tolerated():
        F.cross_entropy(torch.zeros(2, 3, requires_grad=True), torch.tensor([0, 99]))
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
    process.join()
    heading, *lines = capfd.readouterr().err.partition(SUMMARY)[2].splitlines()
    assert process.exitcode == 0
    assert heading.endswith("32 tolerated")
    assert "dataset[3]" in lines[0] and "more" in lines[-1]
    assert "target 99" not in "".join(lines)


@pytest.mark.gpu
@everywhere
@sanitizes
def test_an_assert_on_the_original_label_points_to_skip_bad(mode):
    gpuguard.install(mode=mode, tolerate=1, watch=())
    x = torch.zeros(2, 3, device="cuda", requires_grad=True)
    target = torch.tensor([0, 7], device="cuda")
    with tolerated(), pytest.raises(RuntimeError, match="device-side assert") as caught:
        loss = F.cross_entropy(x, target)
        torch.zeros(3, device="cuda")[target]
        loss.backward()
        torch.cuda.synchronize()
    note = note_on(caught.value)
    assert note.count("gpuguard.skip_bad") == 1
    assert "not tolerated" not in note


def note_on(error):
    session.annotate(error)
    return flat(" ".join(notes(error)))


@sanitizes
def test_only_an_error_of_the_same_step_that_a_label_can_cause_gets_the_note():
    gpuguard.install(tolerate=9)
    assert not note_on(IndexError("list index out of range"))
    with tolerated():
        step("cpu", [0, 7])
    for error in (IndexError("list index out of range"), KeyError(7), Exception("odd")):
        assert "tolerated just before this error" in note_on(error)
    with pytest.raises(OutOfRangeError) as caught:
        F.multi_margin_loss(torch.zeros(2, 3), torch.tensor([0, 7]))
    assert "gpuguard.skip_bad" in note_on(caught.value)
    for error in (OSError("No space left"), RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")):
        assert "tolerated" not in note_on(error)

    step("cpu", [0, 1])
    assert not note_on(KeyError(7))
    assert "tolerated" in note_on(RuntimeError("CUDA error: device-side assert triggered"))
    train(labels_with({3: 7}))
    assert not note_on(KeyError(7))
    assert "tolerated" not in note_on(RuntimeError("CUDA error: device-side assert triggered"))
    train(labels_with({23: 7}))
    assert "dataset[23]" in note_on(KeyError(7))


@pytest.mark.gpu
@sanitizes
@pytest.mark.parametrize("ignored", [-100, 0])
def test_labels_that_are_overwritten_before_backward_are_judged_as_the_loss_saw_them(ignored):
    def train(labels, next_labels):
        target = torch.tensor(labels, device="cuda")
        loss = F.cross_entropy(torch.zeros(2, 3, device="cuda", requires_grad=True), target, ignore_index=ignored)
        target.copy_(torch.tensor(next_labels))
        loss.backward()
        return loss

    gpuguard.install(mode="deferred", tolerate=5, nan="off")
    for labels in ([7, 8], [7, ignored]):
        with pytest.raises(OutOfRangeError) as caught:
            train(labels, [1, 2])
        assert "no valid target is left" in flat(caught.value)
    assert train([7, 1], [9, 9]).isfinite()
