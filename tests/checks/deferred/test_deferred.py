"""mode="deferred": no wait before backward is queued, and a bad value raises from backward."""

import copy
import gc
import re
import sys
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from cases import DEFAULT_GROUPS, LEGAL, OTHER_GROUPS, evaluate
from helpers import flat, notes, run, script
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import gpuguard
from gpuguard import OutOfRangeError

pytestmark = pytest.mark.gpu

FIELDS = ("op", "value", "position", "count", "filename", "lineno", "hint", "caller")
DEFERRED = ("cross_entropy", "nll_loss", "embedding", "embedding_bag")


def T(values, **options):
    return torch.tensor(values, device="cuda", **options)


def leaf(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).cuda().requires_grad_()


def something_backward():
    leaf(1).sum().backward()


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = nn.Embedding(9, 4, **options), nn.Linear(4, 3)
        self.cuda()

    def forward(self, ids, target):
        return F.cross_entropy(self.head(self.words(ids)), target)

    def gradients(self):
        found = [p.grad.to_dense().clone() for p in self.parameters() if p.grad is not None]
        self.zero_grad()
        return found


def same(ours, theirs):
    return len(ours) == len(theirs) > 0 and all(map(torch.equal, ours, theirs))


@pytest.mark.parametrize("case", DEFAULT_GROUPS, ids=lambda case: case.code)
def test_the_error_is_strict_modes_but_for_when_it_comes(case):
    errors, at_the_call = [], []
    code = case.code
    if case.op in DEFERRED:  # Only a call that a backward may follow is deferred.
        code = re.sub(r"\bZ\([\d,]+\)(?! \+)", r"\g<0>.requires_grad_()", code, count=1)
    for mode in ("strict", "deferred"):
        gpuguard.install(mode=mode)
        with pytest.raises(OutOfRangeError) as caught:
            at_the_call.append(True)
            evaluate(code, "cuda")
            at_the_call[-1] = False
            something_backward()
        errors.append(caught.value)
    strict, deferred = (repr([getattr(error, name) for name in FIELDS]) for error in errors)
    assert strict == deferred
    assert at_the_call == [True, case.op not in DEFERRED or "max_norm" in case.code]
    assert T([1, 2]).sum().item() == 3


def test_legal_programs_pass():
    gpuguard.install(mode="deferred", checks="all")
    for code in LEGAL:
        evaluate(code, "cuda")
    something_backward()
    gpuguard.uninstall()


def test_the_other_groups_record():
    with pytest.raises(RuntimeError, match="device-side assert") as caught, gpuguard.guard(mode="deferred"):
        evaluate(OTHER_GROUPS[0].code, "cuda")
        torch.cuda.synchronize()
    assert "multinomial got weight inf" in notes(caught.value)[0]


# A step with a bad value, and the same with its replacement written out.
STEPS = {
    "weights and smoothing": lambda x, t, _: F.cross_entropy(x, T([0, t]), T([1.0, 2, 3, 4]), label_smoothing=0.2),
    "nll_loss": lambda x, t, _: F.nll_loss(x, T([t, 1]), reduction="sum"),
    "spatial": lambda x, t, _: F.cross_entropy(x.view(1, 2, 2, 2), T([[[0, t], [1, 1]]]), reduction="none").sum(),
    "3-D": lambda x, t, _: F.cross_entropy(x.view(2, 2, 2), T([[0, t], [1, 1]]).t()),
    "dense": lambda x, _, i: F.embedding(T([1, i]), x).square().sum(),
    "sparse": lambda x, _, i: F.embedding(T([1, i]), x, sparse=True).square().sum(),
    "by frequency": lambda x, _, i: F.embedding(T([1, i, 0], dtype=torch.int32), x, scale_grad_by_freq=True).sum(),
    "frozen": lambda x, _, i: (F.embedding(T([1, i]), x.detach()) * x).sum(),
    "bag": lambda x, _, i: F.embedding_bag(T([[1, i]]), x).square().sum(),
    "sparse bag": lambda x, _, i: F.embedding_bag(T([1, i]), x, T([0, 1]), sparse=True).square().sum(),
    "frozen, weighted bag": lambda x, _, i: F.embedding_bag(
        T([1, i]), x.detach(), T([0, 1]), mode="sum", per_sample_weights=x[0, :2]
    ).sum(),
}
WRAPPERS = {
    "plain": lambda step, x: step(x),
    "checkpoint": lambda step, x: checkpoint(step, x, use_reentrant=False),
    "reentrant checkpoint": lambda step, x: checkpoint(step, x, use_reentrant=True),
}


@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
def test_backward_runs_on_the_sanitized_copy_and_the_next_step_is_right(wrapper):
    def gradient(step, target, index):
        x = leaf(2, 4)
        loss = wrapper(lambda x: step(x, target, index), x)
        try:
            loss.backward()
        except OutOfRangeError as error:
            return x.grad.to_dense(), error
        return x.grad.to_dense(), None

    for name, step in STEPS.items():
        (sanitized, _), (good, _) = gradient(step, -100, 0), gradient(step, 1, 1)
        with gpuguard.guard(mode="deferred"):
            gradient(step, 1, 1)  # A frozen table is deferred once a backward has followed its line.
            (first, error), (second, no_error) = gradient(step, 77, 77), gradient(step, 1, 1)
        assert (error.value, error.count, error.lineno is not None, notes(error)) == (77, 1, True, []), name
        assert "zero them" in str(error)
        assert same([first, second], [sanitized, good]) and no_error is None, name


@pytest.mark.simulator
@pytest.mark.parametrize("name", ["nll_loss", "spatial", "dense", "bag", "frozen, weighted bag"])
def test_the_simulators_backward_faults_on_an_unsanitized_index(name):
    def spoil(saved):
        is_index = saved.dtype == torch.int64 and saved.sum() > 1 and saved.max() == 1
        return saved.masked_fill(saved == 1, 77) if is_index else saved

    with torch.autograd.graph.saved_tensors_hooks(spoil, lambda saved: saved):
        loss = STEPS[name](leaf(2, 4), 1, 1)
    with pytest.raises(RuntimeError, match=r"illegal memory access|device-side assert"):
        loss.backward()
        torch.cuda.synchronize()


def test_any_layout_is_copied_right_and_the_users_tensor_is_untouched():
    gpuguard.install(mode="deferred")
    table = leaf(5, 2)

    @settings(max_examples=30)
    @given(
        st.lists(st.integers(-2, 6), min_size=12, max_size=12),
        st.sampled_from([torch.int64, torch.int32]),
        st.sampled_from(
            [lambda t: t, lambda t: t[::3], lambda t: t.view(3, 4).t(), lambda t: t[:2].expand(3, 2), lambda t: t[5]]
        ),
    )
    def check(values, dtype, view):
        base = T(values, dtype=dtype)
        ids = view(base)
        bad = (ids < 0) | (ids > 4)
        rows = F.embedding(ids, table)
        try:
            torch.autograd.grad(rows.sum(), table)
            count = 0
        except OutOfRangeError as error:
            count = error.count
            assert ids[error.position] == error.value
        assert count == bad.sum()
        assert torch.equal(rows, table[ids.masked_fill(bad, 0).long()])
        assert base.tolist() == values

    check()


@pytest.mark.simulator
def test_a_correct_step_has_one_launch_a_check_and_one_wait_a_stream():
    from simulator import controls

    model, batch, side = Model(), (T([1, 8]), T([2, 0])), torch.cuda.Stream()
    with controls.count() as stock:
        model(*batch).backward()
    expected = model.gradients()
    gpuguard.install(mode="deferred")
    model(*batch).backward()
    assert same(model.gradients(), expected)

    queued = []
    model.words.weight.register_post_accumulate_grad_hook(lambda _: queued.append(controls.counters()["waits"]))
    before = controls.counters()["waits"]
    with controls.count() as ours:
        model(*batch).backward()
    assert queued == [before]
    assert (ours.driver_launches, ours.runtime_launches, ours.waits) == (2, stock.runtime_launches, 1)
    assert ours.copies == stock.copies + 1  # The nan guard copies the loss, without a sync.

    with controls.count() as ours:
        with torch.cuda.stream(side):
            other = model(*batch)
        torch.cuda.current_stream().wait_stream(side)
        (model(*batch) + other).backward()
    assert ours.waits == 2


def test_the_error_names_the_call_and_its_module():
    gpuguard.install(mode="deferred")
    model = Model()
    loss = model(T([1, 9]), T([2, 0]))
    with pytest.raises(OutOfRangeError) as caught:
        loss.backward()
    assert caught.value.caller == (__file__, Model.forward.__code__.co_firstlineno + 1)
    assert "module words" in flat(caught.value)
    assert "input int64 [2], cuda:0" in str(caught.value)


def test_two_findings_give_one_error_and_a_note():
    gpuguard.install(mode="deferred")
    with pytest.raises(OutOfRangeError, match="embedding got id 9") as caught:
        Model()(T([1, 9]), T([2, 3])).backward()
    assert "cross_entropy got target 3" in notes(caught.value)[0]


def test_autocast_with_a_scaler_and_accumulation():
    def train(batches):
        model, scaler, raised = Model(), torch.amp.GradScaler(init_scale=4.0), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step, targets in enumerate(batches):
            try:
                for target in targets:
                    with torch.autocast("cuda"):
                        loss = model(T([1, 2]), T([0, target]))
                    scaler.scale(loss).backward()
            except OutOfRangeError:
                raised.append(step)
            else:
                scaler.step(optimizer)
                scaler.update()
            optimizer.zero_grad()
        return list(model.parameters()), raised

    expected, _ = train([[1, 2], [2, 0]])
    gpuguard.install(mode="deferred")
    weights, raised = train([[1, 2], [1, 7, 1], [2, 0]])
    assert raised == [1]
    assert same(weights, expected)


def test_a_side_stream():
    gpuguard.install(mode="deferred")
    model, batch, side = Model(), (T([1, 2]), T([0, 7])), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        loss = model(*batch)
    torch.cuda.current_stream().wait_stream(side)
    with pytest.raises(OutOfRangeError, match="target 7"):
        loss.backward()


def test_a_refilled_buffer_gives_the_value_that_was_used():
    gpuguard.install(mode="deferred")
    target = T([0, 7, 1])
    loss = F.cross_entropy(leaf(3, 3), target)
    target.copy_(T([9, 1, 1]))
    with pytest.raises(OutOfRangeError) as caught:
        loss.backward()
    assert (caught.value.value, caught.value.position, caught.value.count) == (7, (1,), None)


@pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
def test_a_scope_raises_as_it_closes_and_a_later_backward_is_safe(wrapper):
    x, expected = leaf(2, 4), leaf(2, 4)
    STEPS["dense"](expected, 0, 0).backward()
    with pytest.raises(OutOfRangeError, match="got id 77") as caught, gpuguard.guard(mode="deferred"):
        loss = wrapper(lambda x: STEPS["dense"](x, 0, 77), x)
    assert "no backward() came" in str(caught.value)
    loss.backward()
    assert same([x.grad], [expected.grad])


def test_a_scope_that_another_error_leaves_adds_a_note():
    with pytest.raises(KeyError) as caught, gpuguard.guard(mode="deferred"):
        F.cross_entropy(leaf(2, 3), T([0, 7]))
        raise KeyError
    assert "got target 7" in notes(caught.value)[0]


def test_with_no_backward_the_optimizer_raises_before_it_steps():
    gpuguard.install(mode="deferred")
    model = Model()
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), copy.deepcopy(list(model.parameters()))
    model(T([1]), T([1])).backward()
    model(T([1]), T([7]))
    with pytest.raises(OutOfRangeError, match="target 7"):
        optimizer.step()
    assert same(list(model.parameters()), before)


def test_with_nothing_after_it_the_finding_is_printed_at_exit(tmp_path):
    program = """
        import gpuguard, torch
        gpuguard.install(mode="deferred")
        torch.nn.functional.embedding(torch.tensor([5], device="cuda"), torch.zeros(2, 2).cuda().requires_grad_())
    """
    assert "gpuguard: embedding got id 5" in run(sys.executable, script(tmp_path, program)).stderr


@pytest.mark.parametrize("off", [torch.no_grad, torch.inference_mode])
def test_where_no_backward_can_come_it_waits(off):
    gpuguard.install(mode="deferred")
    with off(), pytest.raises(OutOfRangeError, match="was not run"):
        Model()(T([9]), T([0]))


def test_a_custom_function_gets_no_copy_since_its_backward_has_the_original():
    class Lookup(torch.autograd.Function):
        @staticmethod
        def forward(ctx, table, ids):
            return F.embedding(ids, table)

    gpuguard.install(mode="deferred")
    for lookup in (Lookup.apply, lambda *args: checkpoint(Lookup.apply, *args, use_reentrant=True)):
        with pytest.raises(OutOfRangeError, match="was not run"):
            lookup(leaf(2, 2), T([5]))


def test_only_the_outermost_backward_raises():
    gpuguard.install(mode="deferred")
    x, reached = leaf(2, 3), []
    x.register_hook(lambda _: reached.append(True))
    logits = checkpoint(torch.tanh, x * 2, use_reentrant=True)
    with pytest.raises(OutOfRangeError):
        F.cross_entropy(logits, T([0, 7])).backward()
    assert reached


def test_each_training_thread_gets_its_own_error():
    gpuguard.install(mode="deferred")
    together, outcomes = threading.Barrier(2), {}

    def train(target):
        F.cross_entropy(leaf(1, 3), T([0])).backward()
        together.wait()
        loss = F.cross_entropy(leaf(1, 3), T([target]))
        for turn in (0, 7):  # the good one goes first
            together.wait()
            if turn == target:
                try:
                    outcomes[target] = loss.backward()
                except OutOfRangeError as error:
                    outcomes[target] = error.value

    threads = [threading.Thread(target=train, args=[target]) for target in (0, 7)]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    assert outcomes == {0: None, 7: 7}


def test_if_something_else_uses_the_original_the_finding_is_a_note():
    target, scope = T([0, 7]), gpuguard.guard(mode="deferred", checks="losses")
    with pytest.raises(RuntimeError, match="device-side assert") as caught, scope:
        loss = F.cross_entropy(leaf(2, 3), target)
        (loss * T([1.0, 2, 3])[target]).sum().backward()
    assert "cross_entropy got target 7" in notes(caught.value)[0]
    assert "Restart needed" in notes(caught.value)[0]


def test_a_call_that_torch_refuses_leaves_no_finding():
    gpuguard.install(mode="deferred")
    with pytest.raises(ValueError, match="batch_size"):
        F.cross_entropy(leaf(3, 3), T([0, 7]))
    something_backward()


def test_torch_still_refuses_the_dtypes_that_it_did():
    def outcome(dtype):
        try:
            return F.cross_entropy(leaf(2, 3), T([0, 1], dtype=dtype)).item()
        except RuntimeError as error:
            return str(error)

    dtypes = (torch.int32, torch.int16, torch.uint8, torch.bool)
    expected = list(map(outcome, dtypes))
    gpuguard.install(mode="deferred")
    assert list(map(outcome, dtypes)) == expected


def test_a_captured_graph_records():
    (logits, target), graph = (leaf(2, 3), T([0, 1])), torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="device-side assert") as caught, gpuguard.guard(mode="deferred"):
        F.cross_entropy(logits, target).backward()
        with torch.cuda.graph(graph):
            F.cross_entropy(logits, target)
        target[1] = 7
        graph.replay()
        torch.cuda.synchronize()
    assert "got target 7" in notes(caught.value)[0]


def test_a_pending_check_keeps_no_activation_alive():
    gpuguard.install(mode="deferred")
    logits = leaf(2, 3) * 2
    alive = weakref.ref(logits)
    F.cross_entropy(logits, T([0, 1]))
    del logits
    assert alive() is None


@pytest.mark.parametrize("with_backward", [True, False])
def test_memory_is_flat(with_backward):
    gpuguard.install(mode="deferred")
    table, ids, sizes = leaf(2, 1), T([0]), []
    for steps in (20, 400):
        for _ in range(steps):
            rows = F.embedding(ids, table)
            if with_backward:
                rows.sum().backward()
            torch.cuda.synchronize()  # the simulated GPU never catches up by itself
        gc.collect()
        sizes.append((sys.getallocatedblocks(), torch.cuda.memory_allocated()))
    assert sizes[1][0] - sizes[0][0] < 300
    assert sizes[1][1] == sizes[0][1]


@pytest.mark.simulator
def test_what_is_pending_is_bounded_when_the_gpu_lags(monkeypatch):
    from gpuguard._checks.deferred import pending

    monkeypatch.setattr(pending, "_MAX_RUNNING", 8)
    gpuguard.install(mode="deferred")
    table, ids = leaf(2, 1), T([0])
    for _ in range(30):
        F.embedding(ids, table)
    queues = gpuguard._session.session.guards["mending"].pending.queues
    assert sum(len(queue.running) for queue in queues.values()) == 8


def test_a_table_is_named_when_a_helper_method_calls_it():
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = nn.ModuleDict({"shop": nn.Embedding(5, 2), "user": nn.Embedding(5, 2)})

        def look_up(self, name, ids):
            return self.tables[name](ids)

        def forward(self, **ids):
            return sum(self.look_up(*each) for each in ids.items()).sum()

    model = Tables().cuda()
    gpuguard.install(mode="deferred")
    with pytest.raises(OutOfRangeError, match=r"module +tables\.user"):
        model(shop=T([1]), user=T([9])).backward()
