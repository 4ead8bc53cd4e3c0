"""Strict mode on a GPU: the error comes first, the context lives, and the check is cheap."""

import pickle
import re
import sys
import tracemalloc
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import INSTALL, LINGER, caught_warnings, run, script

import gpuguard
from gpuguard import OutOfRangeError

SKIP_GRAM = """
    import torch, torch.nn.functional as F
    model = torch.nn.Sequential(torch.nn.Embedding(20, 4), torch.nn.Linear(4, 20), torch.nn.LogSoftmax(1)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for words, neighbours in [([1, 2], [3, 25]), ([4, 5], [6, 7])]:
        input = torch.tensor(words).to("cuda")
        target = torch.tensor(neighbours).to("cuda")
        try:
            loss = F.nll_loss(model(input), target)
        except RuntimeError as error:
            print(error)
            continue
        loss.backward()
        optimizer.step()
        print("trained on", words)
"""


def batch(last=0, device="cuda"):
    return torch.zeros(64, 10, device=device), torch.tensor([1] * 63 + [last], device=device)


@pytest.mark.simulator
def test_stock_torch_dies_at_an_innocent_line(tmp_path):
    linger = f"import atexit; atexit.register(exec, {LINGER!r}, {{}})"  # The program never reaches its last line.
    stderr = run(sys.executable, script(tmp_path, linger, SKIP_GRAM), status=1).stderr
    assert "device-side assert triggered" in stderr
    assert 'input = torch.tensor(words).to("cuda")' in stderr


@pytest.mark.gpu
def test_with_one_line_the_loss_raises_and_the_next_batch_trains(tmp_path):
    done = run(sys.executable, script(tmp_path, INSTALL, SKIP_GRAM, LINGER))
    assert done.stdout.startswith("nll_loss got target 25, but the input has 20 classes")
    assert "train.py:9 in <module>" in done.stdout
    assert done.stdout.endswith("CUDA is still usable.\ntrained on [4, 5]\n")
    assert done.stderr == ""


@pytest.mark.gpu
def test_the_whole_message_and_every_field():
    target = torch.zeros(2, 8, 512, dtype=torch.int64)
    target[1, :, 417:] = 255
    target[0, 0, 0] = 3

    def training_step():
        F.cross_entropy(torch.zeros(2, 19, 8, 512, dtype=torch.float16, device="cuda"), target.cuda())

    with gpuguard.guard(), pytest.raises(OutOfRangeError) as caught:
        training_step()
    line = training_step.__code__.co_firstlineno + 1
    assert str(caught.value).splitlines() == [
        "cross_entropy got target 255, but the input has 19 classes",
        "  allowed  0..18, or ignore_index=-100",
        "  found    760 of 8,192 values are bad; the first is target[1, 0, 417]",
        "  tensors  input float16 [2, 19, 8, 512], target int64 [2, 8, 512], cuda:0",
        f"  where    test_strict.py:{line} in training_step",
        "  hint     255 usually marks unlabelled pixels. If so, pass ignore_index=255.",
        "The operation was not run. CUDA is still usable.",
    ]
    assert vars(pickle.loads(pickle.dumps(caught.value))) == {
        "op": "cross_entropy",
        "value": 255,
        "position": (1, 0, 417),
        "count": 760,
        "filename": __file__,
        "lineno": line,
        "hint": "255 usually marks unlabelled pixels. If so, pass ignore_index=255.",
        "sample": None,
        "source": None,
        "caller": (__file__, line),
    }


CALLS = {
    "cross_entropy": lambda x, ids: F.cross_entropy(x, ids),
    "label smoothing": lambda x, ids: F.cross_entropy(x, ids, label_smoothing=0.1),
    "embedding": lambda x, ids: F.embedding(ids, x),
    "max_norm": lambda x, ids: F.embedding(ids, x, max_norm=1.0),
    "binary_cross_entropy": lambda x, ids: F.binary_cross_entropy(x, x.detach()),
    "one_hot": lambda x, ids: F.one_hot(ids, 10) * x,
    "two indices": lambda x, ids: x[ids, ids],
    "bags": lambda x, ids: F.embedding_bag(ids, x, ids[:-1] - 1 + torch.arange(63, device="cuda")),
    "rows as bags": lambda x, ids: F.embedding_bag(ids.view(8, 8), x),
    "smoothing with weights": lambda x, ids: F.cross_entropy(x, ids, x[0].detach() + 1, label_smoothing=0.1),
    "multinomial": lambda x, ids: torch.multinomial(x + 1, 1) * x,
    "gather": lambda x, ids: x.gather(1, ids[:, None]),
}
# These hand their indices to two operators, and each has its own check.
TWO_OPERATORS = ("max_norm", "smoothing with weights")


@pytest.mark.simulator
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("mode", "waits"), [("strict", 1), ("record", 0)])
def test_a_call_and_its_backward_add_one_launch_an_operator_and_nothing_else(name, mode, waits):
    from simulator import controls

    def cost():
        x, ids = batch()
        x.requires_grad_()
        with controls.count() as counted:
            CALLS[name](x, ids).sum().backward()
        return vars(counted)

    _, stock = cost(), cost()
    gpuguard.install(checks="all", mode=mode, nan="off")
    _, guarded = cost(), cost()
    added = {name: guarded[name] - stock[name] for name in stock}
    checks = 2 if name in TWO_OPERATORS else 1
    assert added == dict.fromkeys(stock, 0) | {"driver_launches": checks, "waits": waits * checks}


@pytest.mark.simulator
def test_kernel_torch_launches_nothing_of_ours():
    from simulator import controls

    gpuguard.install(kernel="torch")
    with controls.count() as counted, pytest.raises(OutOfRangeError, match="still usable"):
        F.cross_entropy(*batch(10))
    assert counted.driver_launches == 0


@pytest.mark.gpu
def test_the_check_follows_the_operators_stream_and_device():
    gpuguard.install()
    device = torch.cuda.device_count() - 1
    with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
        F.cross_entropy(*batch(9, device))
        with pytest.raises(OutOfRangeError, match=f"cuda:{device}"):
            F.cross_entropy(*batch(10, device))
        assert torch.cuda.current_device() == 0


@pytest.mark.simulator
@pytest.mark.parametrize("loaded", [False, True])
def test_an_earlier_fault_is_torchs_error_and_not_the_guards(loaded):
    from simulator import controls

    gpuguard.install()
    inputs = batch()
    if loaded:
        F.cross_entropy(*inputs)
    controls.inject_fault(719)
    with pytest.raises(RuntimeError, match="CUDA error: unspecified launch failure"):
        F.cross_entropy(*inputs)
    assert gpuguard.status().guards["kernel"].state != "failed"


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["fused", "torch"])
def test_the_users_sync_debug_mode_is_not_tripped(kernel):
    inputs = batch()
    gpuguard.install(kernel=kernel)
    with caught_warnings():
        torch.cuda.set_sync_debug_mode("error")
    F.cross_entropy(*inputs)
    assert torch.cuda.get_sync_debug_mode() == 2


def test_a_handled_error_keeps_no_tensor_alive(device):
    import gc

    gpuguard.install()
    gc.disable()
    logits, target = batch(10, device)
    alive = weakref.ref(target)
    try:
        F.cross_entropy(logits, target)
    except OutOfRangeError:
        del target
    assert alive() is None


def test_the_module_is_named(device):
    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = torch.nn.ModuleDict({"words": torch.nn.Embedding(9, 2), "kinds": torch.nn.Embedding(3, 2)})

        def forward(self, ids):
            return self.tables["words"](ids) + self.tables["kinds"](ids)

    with gpuguard.guard(), pytest.raises(OutOfRangeError, match=r"module +Sequential\[0\]\.tables\.kinds\n"):
        torch.nn.Sequential(Encoder()).to(device)(torch.tensor([5], device=device))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_a_hundred_million_bad_targets_need_little_extra_memory():
    def peak():
        with open("/proc/self/status") as lines:
            return 1024 * int(re.search(r"VmHWM:\s*(\d+)", lines.read())[1])

    target = torch.full((4, 5000, 5000), 200, dtype=torch.uint8)
    target[0] = 1
    before = peak()
    with pytest.raises(OutOfRangeError) as caught:
        gpuguard.check_targets(target, 19)
    assert (caught.value.count, caught.value.position) == (75_000_000, (1, 0, 0))
    assert peak() - before < target.nbytes


@pytest.mark.simulator
@pytest.mark.parametrize("mode", ["strict", "record"])
def test_memory_is_flat_when_shapes_vary(mode):
    from simulator import controls

    gpuguard.install(mode=mode)
    table, ids = torch.zeros(5, 1, device="cuda"), torch.zeros(3000, dtype=torch.int64, device="cuda")
    F.embedding(ids[:1], table)
    controls.run_driver_kernels(False)
    tracemalloc.start()
    sizes = []
    for lengths in (range(1, 1500), range(1500, 3000)):
        for length in lengths:
            F.embedding(ids[:length], table)
        ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/gpuguard/*")])
        sizes.append(sum(trace.size for trace in ours.traces))
    assert gpuguard.status().guards["kernel"].state == "active"
    assert sizes[1] - sizes[0] < 10_000


def test_a_name_that_the_user_chose_is_one_printable_line():
    model = torch.nn.Sequential()
    model.add_module("table\n  forged   row\x1b[2J", torch.nn.Embedding(2, 1))
    gpuguard.install()
    with pytest.raises(OutOfRangeError) as in_module:
        model(torch.tensor([5]))
    with pytest.raises(OutOfRangeError) as by_name:
        gpuguard.check_targets(torch.tensor([5]), 2, name="caf\udce9\n" + "x" * 9000)
    assert "  module   table\\n  forged   row\\x1b[2J\n" in str(in_module.value)
    assert "caf\\udce9\\n" in str(by_name.value)
    assert len(str(by_name.value).encode()) < 2000
