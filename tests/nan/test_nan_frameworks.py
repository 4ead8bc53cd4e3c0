"""The nan guard under the trainers, the compilers and the kinds of parallelism that people use."""

import logging
import os

import pytest
import torch
import torch.nn.functional as F
from helpers import QUICK, needs, needs_version
from nan_checks import HAS_LINES, SHOWS_UNPACK_HOOKS, check_printed, check_raised, error_of, findings, rows
from nan_faults import (
    BAD_SAMPLE,
    Encoder,
    Fault,
    assert_same_bits,
    features,
    labels,
    mlp,
    padding_mask,
    spoiled,
    train,
)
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

    for reentrant in (None, True, False) if SHOWS_UNPACK_HOOKS else (None, True):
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
            gradient_checkpointing=SHOWS_UNPACK_HOOKS,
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
    assert (rows(finding)["module"], rows(finding)["sample"]) == ("net.0 (Linear)", f"dataset[{BAD_SAMPLE}]")
    gpuguard.install(nan="raise")
    task = Task()
    assert error_of(lambda: fit(task)).sample == BAD_SAMPLE
    assert all(parameter.isfinite().all() for parameter in task.parameters())


@needs_version("torch", "2.8")
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_gives_the_function_and_no_line_in_it(backend, capfd):
    exec(QUICK)

    def masked_row():
        model = Encoder()
        del model.blocks[1:]
        compiled = torch.compile(model, backend=backend)
        return model, (features(6, 16), spoiled(padding_mask(), True)), lambda *batch: compiled(*batch).square().mean()

    fault = Fault(masked_row, None)
    function = f"nan_faults.py:{Encoder.forward.__code__.co_firstlineno} in forward"
    gpuguard.install(nan="raise")
    error = error_of(lambda: train(fault))
    assert (error.op, error.lineno) == (None, None)
    assert "It began in compiled code" in str(error) and f"dataset[{BAD_SAMPLE}]" in rows(error)["sample"]
    assert rows(error).get("where") == (function if HAS_LINES else None)
    gpuguard.install()
    train(fault)
    assert rows(capfd.readouterr().err).get("where") == (function if HAS_LINES else None)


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


@needs_version("torch", "2.8")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_compiled_step_with_a_scaler_is_compiled_as_without_gpuguard():
    def graph_sizes():
        torch.compiler.reset()
        graphs = []
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters())
        scaler = torch.amp.GradScaler("cpu")

        @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
        def step(x):
            scaler.scale(model(x).sum()).backward()
            scaler.step(optimizer)
            scaler.update()

        for _ in range(3):
            step(torch.ones(2, 6))
        return [len(graph.graph.nodes) for graph in graphs]

    stock = graph_sizes()
    gpuguard.install()
    assert graph_sizes() == stock
