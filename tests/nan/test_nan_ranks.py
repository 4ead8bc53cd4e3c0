"""On several ranks, the one at fault names the origin, the others say one line, and the search hangs nobody."""

import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import flat, needs_version
from nan_checks import error_of, findings, needs_unpack_hooks, rows
from nan_faults import BAD_SAMPLE, assert_same_bits, features, labels, mlp, overflowing, spoiled
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import gpuguard
from gpuguard._nan import idle_gpu

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback interface")


def on_two_ranks(job, folder):
    """Run the job in two forked processes, and return what each wrote to stderr."""

    def one_rank(rank):
        os.dup2(os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
        sys.stderr = sys.__stderr__
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        torch.manual_seed(0)
        job(rank)
        assert gpuguard.status().guards["nan"].state == "active"
        dist.barrier()

    torch.multiprocessing.start_processes(one_rank, nprocs=2, start_method="fork")
    return [(folder / f"{rank}.log").read_text() for rank in range(2)]


def halves(tensors, rank):
    """Rank 1 gets the bad sample, at its third step."""
    return DataLoader(TensorDataset(*tensors), 4, sampler=range(rank, len(tensors[0]), 2))


@pytest.mark.slow
def test_ddp_names_the_rank_and_with_raise_every_rank_can_skip_the_step(tmp_path):
    def job(rank):
        tensors = (spoiled(features(), torch.nan, 2), labels())
        for nan in ("raise", "warn"):
            gpuguard.install(nan=nan)
            model = torch.nn.parallel.DistributedDataParallel(mlp())
            optimizer = torch.optim.SGD(model.parameters())
            skipped = []
            for step, (x, y) in enumerate(halves(tensors, rank), 1):
                optimizer.zero_grad()
                try:
                    F.cross_entropy(model(x), y).backward()
                    optimizer.step()
                except gpuguard.NonFiniteError as error:
                    skipped.append((step, error.sample))
            assert skipped == ([(3, BAD_SAMPLE if rank else None)] if nan == "raise" else [])
            assert model.module[0].weight.isfinite().all() == (nan == "raise")

    (first,), (second,) = map(findings, on_two_ranks(job, tmp_path))
    assert "only received it: it was already in the parameter module." in first
    assert len(first.splitlines()) == 1
    assert rows(second)["rank"].startswith("1 of 2")
    assert rows(second)["sample"] == f"dataset[{BAD_SAMPLE}]"


@pytest.mark.slow
@needs_version("torch", "2.6")
@pytest.mark.parametrize("checkpointed", [False, pytest.param(True, marks=needs_unpack_hooks)])
def test_fsdp2_on_one_rank_alone(checkpointed, tmp_path):
    from torch.distributed.fsdp import fully_shard

    def gradients(rank, damaged=False):
        torch.manual_seed(0)
        run_block = (lambda block, x: checkpoint(block, x, use_reentrant=False)) if checkpointed else None
        model, tensors, _ = overflowing(*filter(None, [run_block]))
        model.blocks[0].up.weight.data[0, 0] += torch.nan if damaged else 0
        for module in (*model.blocks, model):
            fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
        for (ids,) in halves(tensors, rank):
            model.zero_grad()
            model(ids).backward()
        return [parameter.grad.to_local() for parameter in model.parameters()]

    def job(rank):
        stock = gradients(rank)
        gpuguard.install()
        assert_same_bits(gradients(rank), stock)
        gradients(rank, damaged=True)

    (damaged,), (overflow, elsewhere) = map(findings, on_two_ranks(job, tmp_path))
    # A checkpoint is read during backward, when FSDP has gathered the whole parameter again.
    assert f"{'already in' if checkpointed else 'shard of'} the parameter blocks.0.up.weight" in elsewhere
    assert "began in mm, which overflowed float16." in overflow
    assert (rows(overflow)["module"], rows(overflow)["sample"]) == ("blocks.1.down", f"dataset[{BAD_SAMPLE}]")
    assert "already in the parameter blocks.0.up.weight" in damaged


def pipeline_gradient(rank, x):
    """Run one step of a pipeline of two stages, in two micro-batches."""
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    # A stage learns its shapes from a pass over uninitialized memory, which this fills with NaN.
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    layer = torch.nn.Linear(6, 6)
    schedule = ScheduleGPipe(PipelineStage(layer, rank, 2, torch.device("cpu")), 2, loss_fn=F.mse_loss)
    schedule.step(x) if rank == 0 else schedule.step(target=torch.ones(4, 6))
    return [layer.weight.grad]


@pytest.mark.slow
@needs_version("torch", "2.7")
def test_pipeline_stages_pass_through_and_the_last_one_reports(tmp_path):
    x = torch.ones(4, 6)
    x[3] = torch.nan

    def job(rank):
        stock = pipeline_gradient(rank, x)
        gpuguard.install()
        assert_same_bits(pipeline_gradient(rank, x), stock)

    first, (last,) = map(findings, on_two_ranks(job, tmp_path))
    assert first == []
    assert "NaN at step 2. Rank 1 probably only received it" in last
    assert "the output of the stage before" in last


@pytest.mark.slow
@needs_version("torch", "2.7")
@pytest.mark.parametrize("nan", ["warn", "raise"])
def test_the_pass_in_which_a_pipeline_learns_its_shapes_is_no_step(nan, tmp_path):
    def job(rank):
        stock = pipeline_gradient(rank, torch.ones(4, 6))
        gpuguard.install(nan=nan)
        assert_same_bits(pipeline_gradient(rank, torch.ones(4, 6)), stock)

    assert list(map(findings, on_two_ranks(job, tmp_path))) == [[], []]


@pytest.mark.slow
@pytest.mark.simulator
@pytest.mark.parametrize(
    ("wrapper", "mode"),
    [("ddp", "strict"), ("ddp", "record"), pytest.param("fsdp2", "strict", marks=needs_version("torch", "2.6"))],
)
def test_a_regression_on_two_gpu_ranks(wrapper, mode, tmp_path):
    def job(rank):
        gpuguard.install(mode=mode)
        model = mlp().cuda()
        if wrapper == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model)
        else:
            from torch.distributed.fsdp import fully_shard

            fully_shard(model, mesh=dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, "cuda"))
        optimizer = torch.optim.SGD(model.parameters())
        for x, y in halves((spoiled(features().abs(), -99, 0), features(4)), rank):
            optimizer.zero_grad()
            x = x.cuda()
            loss = F.mse_loss((model(x).exp() * x[:, :1]).sqrt(), y.cuda())
            loss.backward()
            optimizer.step()
            loss.item()

    healthy_log, faulty_log = on_two_ranks(job, tmp_path)
    (received,), (origin,) = findings(healthy_log), findings(faulty_log)
    assert "received it" in received and "dataset" not in healthy_log and "sqrt" not in healthy_log
    assert len(received.splitlines()) == 1
    assert origin.startswith("the loss is NaN at step 3.")
    if mode == "strict":
        assert "It began in sqrt" in origin
        assert rows(origin)["sample"] == f"dataset[{BAD_SAMPLE}]"


@pytest.mark.simulator
@pytest.mark.parametrize("nan", ["warn", "raise"])
@pytest.mark.parametrize("driver_can_poll", [True, False])
def test_no_kernel_is_launched_while_the_gpu_may_be_waiting_for_a_peer(nan, driver_can_poll, monkeypatch):
    from simulator import controls

    def step(x):
        loss = (weight * x).log().sum()
        with controls.count() as added:
            try:
                loss.backward()
            except gpuguard.NonFiniteError:
                assert nan == "raise"
        return added.aten_ops

    weight = torch.nn.Parameter(torch.ones(2, device="cuda"))
    good, bad = torch.ones(2, device="cuda"), -torch.ones(2, device="cuda")
    step(good)
    stock = step(bad)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(idle_gpu, "SECONDS_TO_WAIT", 0.01)
    gpuguard.install(nan=nan)
    controls.set_stuck(True)
    with monkeypatch.context() as patch:
        patch.setattr(idle_gpu, "can_poll_all_streams", lambda: driver_can_poll)
        patch.setattr(torch.cuda, "synchronize", lambda *_: pytest.fail("this wait would never end"))
        assert step(bad) == stock
    (finding,) = gpuguard.findings()
    assert "may be waiting for another rank" in flat(finding.message)
    controls.set_stuck(False)
    gpuguard.install(nan="raise")
    assert error_of(lambda: (weight * bad).log().sum().backward()).op == "log"


@pytest.mark.slow
@pytest.mark.simulator
def test_without_a_search_only_the_rank_with_finite_weights_lists_its_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(idle_gpu, "can_poll_all_streams", lambda: False)

    def job(rank):
        gpuguard.install()
        model = torch.nn.parallel.DistributedDataParallel(mlp().cuda())
        optimizer = torch.optim.SGD(model.parameters())
        for (x,) in halves((spoiled(features().abs(), -99, 0),), rank):
            optimizer.zero_grad()
            (model(x.cuda()).exp() * x.cuda()[:, :1]).sqrt().mean().backward()
            optimizer.step()

    (received,), (own,) = map(findings, on_two_ranks(job, tmp_path))
    assert "may only have received it" in received and len(received.splitlines()) == 1
    assert "NaN at step 3." in own and f"dataset[{BAD_SAMPLE}]" in rows(own)["sample"]


@pytest.mark.slow
def test_only_the_rank_at_fault_traces_a_gradient_that_collapses_the_scale(tmp_path):
    def job(rank):
        gpuguard.install()
        model = torch.nn.parallel.DistributedDataParallel(mlp())
        optimizer = torch.optim.SGD(model.parameters())
        scaler = torch.amp.GradScaler("cpu", 1.0)
        for _ in range(40):
            optimizer.zero_grad()
            scaler.scale((model(torch.ones(2, 6)).exp() * (1 - rank)).sqrt().mean()).backward()
            scaler.step(optimizer)
            scaler.update()

    (received,), (at_fault,) = map(findings, on_two_ranks(job, tmp_path))
    assert "only received it" in received and "sqrt" not in received
    assert "It began in the gradient of sqrt." in at_fault


@pytest.mark.slow
def test_a_nan_that_begins_in_one_ranks_gradient(tmp_path):
    def job(rank):
        for nan in ("raise", "warn"):
            gpuguard.install(nan=nan)
            model = torch.nn.parallel.DistributedDataParallel(mlp())
            optimizer = torch.optim.SGD(model.parameters())
            for factor in (1, torch.nan if rank else 1, 1):
                outputs = model(torch.ones(2, 6))
                outputs.register_hook(lambda gradient, factor=factor: gradient * factor)
                try:
                    outputs.sum().backward()
                except gpuguard.NonFiniteError as error:
                    assert ("began during backward" if rank else "only received it") in str(error)
                    break
                optimizer.step()
        assert [finding.outcome for finding in gpuguard.findings()] == ["raised", "reported"]

    for (finding,) in map(findings, on_two_ranks(job, tmp_path)):
        assert "If no rank reports step 4, it began in a gradient" in finding


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("with_gradient", [False, True])
def test_a_rank_that_gathers_anothers_nan_names_none_of_its_samples(with_gradient, tmp_path):
    from torch.distributed.nn.functional import all_gather

    def job(rank):
        gpuguard.install()
        model = mlp()
        for (x,) in halves((spoiled(features(), torch.nan),), rank):
            own = model(x)
            everyones = torch.cat(all_gather(own if with_gradient else own.detach()))
            model.zero_grad()
            (own @ everyones.T).logsumexp(1).mean().backward()

    healthy_log, faulty_log = on_two_ranks(job, tmp_path)
    (received,), (origin,) = findings(healthy_log), findings(faulty_log)
    assert "dataset[" not in healthy_log and ("only received it" in received) == with_gradient
    assert rows(origin)["sample"] == f"dataset[{BAD_SAMPLE}]"
