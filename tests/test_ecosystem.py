"""A new user's first failure in real libraries, with a bare install(). Imports are slow, so scenarios share a test."""

import os
import re

import pytest
import torch
from helpers import INSTALL, flat, needs
from torch import nn

import gpuguard
from gpuguard import OutOfRangeError

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def error_of(action):
    with pytest.raises(OutOfRangeError, match="still usable") as caught:
        action()
    return caught.value


def check(error, value, line, through, module, hint=""):
    """`line` is a part of the user's line, and `through` a pattern for the library's file."""
    filename, lineno = error.caller
    with open(filename, encoding="utf-8") as file:
        assert (filename, line in file.readlines()[lineno - 1]) == (__file__, True)
    rows = dict(re.findall(r"^  (\w+) +(.*)", str(error), re.MULTILINE))
    library = rf", through {through}\.py:\d+" if through else ""
    assert re.fullmatch(rf"test_ecosystem\.py:{lineno} in \S+{library}", rows["where"])
    assert (str(error.value), rows.get("module")) == (str(value), module)
    assert hint in (error.hint or "")


def fails_without_gpuguard(action):
    """This ends the context, so it comes last."""
    gpuguard.uninstall()
    with pytest.raises(RuntimeError, match="device-side assert"):
        action()
        torch.cuda.synchronize()


@needs("transformers")
def test_transformers():
    os.environ |= {"HF_HUB_OFFLINE": "1", "SIMULATOR_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "0"}
    gpuguard.install()
    import transformers

    small = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8}
    small |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    torch.manual_seed(0)

    roberta = transformers.XLMRobertaModel(transformers.XLMRobertaConfig(max_position_embeddings=514, **small)).cuda()

    def encode(length, token=5, **options):
        return roberta(torch.full((1, length), token, device="cuda"), **options).last_hidden_state

    source = "transformers/models/xlm_roberta/modeling_xlm_roberta"
    check(error_of(lambda: encode(513)), 514, "roberta(", source, "embeddings", "truncate it to 512")
    error = error_of(lambda: encode(513, token_type_ids=torch.zeros(1, 513, dtype=torch.int64, device="cuda")))
    check(error, 514, "roberta(", source, "embeddings.position_embeddings", "truncate it to 512")
    assert encode(512).isfinite().all()
    check(error_of(lambda: encode(3, 20)), 20, "roberta(", source, "embeddings.word_embeddings", "resize_token_emb")
    roberta.resize_token_embeddings(21, mean_resizing=False)
    assert encode(3, 20).isfinite().all()

    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**small)).cuda()
    for weight in llama.model.layers[0].mlp.parameters():
        weight.data *= 10_000

    def generate(dtype):
        return llama.to(dtype).generate(torch.tensor([[3, 4]], device="cuda"), do_sample=True, max_new_tokens=1)

    error, source = error_of(lambda: generate(torch.float16)), "transformers/generation/utils"
    check(error, "nan", ".generate(", source, "LlamaForCausalLM", "overflow in float16")
    assert generate(torch.bfloat16).shape == (1, 3)

    fails_without_gpuguard(lambda: encode(513))


class DiceLoss(nn.Module):
    def forward(self, probabilities, target, counted=1):
        hot = torch.zeros_like(probabilities).scatter_(1, target, 1) * counted
        return 1 - 2 * (probabilities * hot).sum() / (probabilities * counted + hot).sum()


def test_void_pixels_in_a_dice_loss():
    gpuguard.install()
    probabilities, target = torch.full((4, 19), 1 / 19).cuda(), torch.tensor([[0], [18], [255], [255]]).cuda()
    check(error_of(lambda: DiceLoss()(probabilities, target)), 255, "scatter_", None, "DiceLoss", "with 0 first")
    void = target == 255
    advised = DiceLoss()(probabilities, target.masked_fill(void, 0), ~void)
    assert torch.isclose(advised, DiceLoss()(probabilities[:2], target[:2]))
    fails_without_gpuguard(lambda: DiceLoss()(probabilities, target))


def test_a_box_on_the_images_edge():
    gpuguard.install(watch="all")
    images, centres = torch.tensor([0, 0, 1]).cuda(), torch.tensor([[0.5, 0.1], [0.35, 1.0], [0.7, 0.5]]).cuda()

    def mark(last=None):
        grid, (rows, columns) = torch.zeros(2, 13, 13, device="cuda"), (centres * 13).long().clamp(0, last).T
        grid[images, rows, columns] = 1
        return grid

    error = error_of(mark)
    check(error, 13, "grid[images", None, None, "clamp it to 12")
    assert "start at" not in error.hint
    assert mark(last=12)[0, 4, 12] == 1
    fails_without_gpuguard(mark)


@needs("torch_geometric")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="its import needs TorchScript")
def test_pytorch_geometric():
    gpuguard.install()
    from torch_geometric.nn import GCNConv, SAGEConv

    class Network(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.conv = layer(2, 2)

        def forward(self, x, edges):
            return self.conv(x, edges)

    def run(layer, edges):
        return Network(layer).cuda()(torch.ones(4, 2).cuda(), torch.tensor(edges).cuda())

    error = error_of(lambda: run(GCNConv, [[1, 2, 3], [2, 3, 4]]))
    check(error, 4, "self.conv(", "torch_geometric/utils/_scatter", "conv", "count from 1")
    assert run(GCNConv, [[0, 1, 2], [1, 2, 3]]).isfinite().all()
    # This layer runs code that the library generates outside its package, and rewords what it catches.
    with pytest.raises(ValueError, match="dim_size") as caught:
        run(SAGEConv, [[0, 1], [1, 9]])
    check(caught.value.__cause__, 9, "self.conv(", "torch_geometric/utils/_scatter", "conv.aggr_module")

    torch.optim.SGD(nn.Linear(1, 1).parameters())  # An edge's source is looked up with x[index], as in training.
    error = error_of(lambda: run(GCNConv, [[0, 9], [1, 2]]))
    check(error, 9, "self.conv(", "torch_geometric/nn/conv/gcn_conv", "conv")
    fails_without_gpuguard(lambda: run(GCNConv, [[1, 2, 3], [2, 3, 4]]))


@needs("ipykernel")
def test_in_jupyter_the_cell_is_named(tmp_path):
    from jupyter_client.manager import KernelManager

    cells = [
        INSTALL + "import torch",
        "def pick(x, labels):\n    return x.gather(1, labels)",
        "pick(torch.zeros(1, 3).cuda(), torch.tensor([[5]]).cuda())",
    ]
    os.environ |= {"IPYTHONDIR": str(tmp_path), "JUPYTER_RUNTIME_DIR": str(tmp_path)}
    manager = KernelManager(ip="127.0.0.1")
    manager.start_kernel()
    client = manager.client()
    try:
        client.wait_for_ready(120)
        *_, reply = (client.execute_interactive(cell, timeout=120)["content"] for cell in cells)
    finally:
        manager.shutdown_kernel(now=True)
    assert reply["ename"] == "OutOfRangeError"
    assert "where cell In[2], line 2 in pick hint" in flat(reply["evalue"])
    assert "label 5 needs 6 outputs" in flat(reply["evalue"])
