"""The nan guard under the trainers, the compilers and the kinds of parallelism that people use."""

import logging
import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import QUICK, flat, needs, needs_version
from nan_checks import check_printed, check_raised, error_of, findings, rows
from nan_faults import (
    BAD_SAMPLE,
    FAULTS,
    Encoder,
    Fault,
    assert_same_bits,
    features,
    labels,
    mlp,
    overflowing,
    padding_mask,
    spoiled,
    train,
)
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import gpuguard

pytestmark = pytest.mark.slow


def overflowing_llama(reentrant=None):
    """Token 98 drives one channel of layer 1, as an outlier feature would."""
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=99, use_cache=False))
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 0
        model.model.embed_tokens.weight[98, 0] = 50
        block = model.model.layers[1].mlp
        block.gate_proj.weight[0, 0] = block.up_proj.weight[0, 0] = 10
        block.down_proj.weight[3, 0] = 40
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def loss(ids):
        with torch.autocast("cpu", torch.float16):
            return model(ids, labels=ids).loss

    return model, (spoiled(labels(98, 12), 98, 7),), loss


@needs("transformers", "accelerate")
def test_transformers(tmp_path, capfd):
    """Importing it is slow, so several scenarios share this test."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    import transformers

    for reentrant in (None, False, True):
        fault = Fault(
            lambda reentrant=reentrant: overflowing_llama(reentrant),
            "mm",
            "overflowed float16",
            "model.layers.1.mlp.down_proj",
            "modeling_llama.py",
            scale=2.0**10,
        )
        check_raised(fault)
        check_printed(fault, capfd)

    def fit():
        transformers.set_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = transformers.ViTForImageClassification(
            transformers.ViTConfig(**sizes, image_size=4, patch_size=2, num_labels=2)
        )
        images = spoiled(features(3, 4, 4), torch.nan, 1, 2, 2)
        samples = [{"pixel_values": image, "labels": i % 2} for i, image in enumerate(images)]
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=3,
            gradient_checkpointing=True,
            num_train_epochs=2,
            report_to=[],
            disable_tqdm=True,
            save_strategy="no",
            use_cpu=True,
        )
        transformers.Trainer(model, arguments, train_dataset=samples).train()
        return [*model.state_dict().values(), torch.get_rng_state()]

    gpuguard.uninstall()
    stock = fit()
    gpuguard.install()
    assert_same_bits(fit(), stock)
    (finding,) = findings(capfd.readouterr().err)
    assert "came in with the data" in finding
    assert rows(finding)["sample"] == f"dataset[{BAD_SAMPLE}]"
    assert rows(finding)["module"] == "vit.embeddings.patch_embeddings.projection"
    gpuguard.install(nan="raise")
    assert error_of(fit).sample == BAD_SAMPLE


@needs("lightning")
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "default::gpuguard.GuardWarning")
def test_lightning(capfd):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch, _):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def fit(task):
        dataset = TensorDataset(spoiled(features(), torch.nan, 2), labels())
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
        trainer = lightning.Trainer(max_epochs=2, accumulate_grad_batches=2, precision="bf16-mixed", **quiet)
        trainer.fit(task, DataLoader(dataset, 4, shuffle=True))

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    gpuguard.install()
    fit(Task())
    (finding,) = findings(capfd.readouterr().err)
    assert (rows(finding)["module"], rows(finding)["sample"]) == ("net.0", f"dataset[{BAD_SAMPLE}]")
    gpuguard.install(nan="raise")
    task = Task()
    assert error_of(lambda: fit(task)).sample == BAD_SAMPLE
    assert all(parameter.isfinite().all() for parameter in task.parameters())


@needs_version("torch", "2.8")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_gives_the_sample_and_the_next_line(backend, capfd):
    exec(QUICK)

    def masked_row():
        model = Encoder()
        del model.blocks[1:]
        compiled = torch.compile(model, backend=backend)
        return model, (features(6, 16), spoiled(padding_mask(), True)), lambda *batch: compiled(*batch).square().mean()

    fault = Fault(masked_row, None)
    filename, lineno = FAULTS["masked_row"].line
    gpuguard.install(nan="raise")
    error = error_of(lambda: train(fault))
    assert (error.op, error.sample, error.filename, error.lineno) == (None, BAD_SAMPLE, filename, lineno + 1)
    gpuguard.install()
    train(fault)
    (finding,) = findings(capfd.readouterr().err)
    assert rows(finding)["where"] == f"nan_faults.py:{lineno + 1} in forward"


@needs_version("torch", "2.8")
@pytest.mark.parametrize("compiled_autograd", [False, True])
def test_a_compiled_backward_is_compiled_as_without_gpuguard(compiled_autograd, capfd):
    def run():
        torch.compiler.reset()
        torch.manual_seed(0)
        graphs = []
        model = mlp()

        def step(x):
            model.zero_grad()
            (model(x).abs() * x[:, :1]).sqrt().log().mean().backward()

        with torch._dynamo.config.patch(compiled_autograd=compiled_autograd):
            compiled = torch.compile(step, backend=lambda graph, _: graphs.append(graph) or graph)
            for value in (1.0, 0.0, 2.0):
                compiled(torch.full((2, 6), value))
        return len(graphs), [parameter.grad for parameter in model.parameters()]

    stock_graphs, stock = run()
    gpuguard.install()
    graphs, gradients = run()
    assert graphs == stock_graphs
    assert_same_bits(gradients, stock)
    assert ["It began in log" in text for text in findings(capfd.readouterr().err)] == [True]
    gpuguard.install(nan="raise")
    assert error_of(run).op == "log"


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


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback interface")


@linux_only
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
    assert "already in the parameter module.0." in first
    assert "Another rank's gradient" in flat(first)
    assert rows(second)["rank"].startswith("1 of 2")
    assert rows(second)["sample"] == f"dataset[{BAD_SAMPLE}]"


@linux_only
@needs_version("torch", "2.6")
@pytest.mark.parametrize("checkpointed", [False, True])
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
    assert f"{'the parameter' if checkpointed else 'shard of'} blocks.0.up.weight" in elsewhere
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


@linux_only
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
    assert "NaN at step 2. It came in with the data: the input of addmm held it already" in last
    assert "the output of the stage before" in flat(last)


@linux_only
@needs_version("torch", "2.7")
@pytest.mark.parametrize("nan", ["warn", "raise"])
def test_the_pass_in_which_a_pipeline_learns_its_shapes_is_no_step(nan, tmp_path):
    def job(rank):
        stock = pipeline_gradient(rank, torch.ones(4, 6))
        gpuguard.install(nan=nan)
        assert_same_bits(pipeline_gradient(rank, torch.ones(4, 6)), stock)

    assert list(map(findings, on_two_ranks(job, tmp_path))) == [[], []]
