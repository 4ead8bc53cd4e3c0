"""TRL's fused loss, in the real package and its real trainers."""

import pytest
import torch
from helpers import needs, needs_version

import gpuguard
from gpuguard import OutOfRangeError

pytestmark = [pytest.mark.slow, needs("datasets"), needs_version("trl", "1.20")]

VOCABULARY = 64


def tiny_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes))


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, unk_token="w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", bos_token="w1", eos_token="w2")


def train(kind, rows, folder, **options):
    """The trained weights."""
    import datasets
    import trl

    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
    config = getattr(trl, f"{kind}Config")(
        str(folder), per_device_train_batch_size=4, num_train_epochs=1, **quiet, **options
    )
    models = {"model": tiny_model()}
    if kind in ("DPO", "KTO"):
        models["ref_model"] = tiny_model()
    if kind == "GRPO":
        models["reward_funcs"] = lambda completions, **_: [float(len(text)) for text in completions]
    dataset = datasets.Dataset.from_list(rows)
    getattr(trl, f"{kind}Trainer")(**models, args=config, train_dataset=dataset, processing_class=tokenizer()).train()
    return torch.nn.utils.parameters_to_vector(models["model"].parameters())


def token_rows(mask=-100, bad_row=None):
    random = torch.Generator().manual_seed(0)
    rows = []
    for index in range(12):
        ids = torch.randint(4, VOCABULARY, (10 + index % 5,), generator=random).tolist()
        rows.append({"input_ids": ids, "labels": [mask] * 3 + ids[3:]})
    if bad_row is not None:
        rows[bad_row]["labels"][6] = 60000
    return rows


def error_of(function, *args, **kwargs):
    with pytest.raises(OutOfRangeError) as caught:
        function(*args, **kwargs)
    return caught.value


# Importing TRL takes longer than all of this, so each test covers several cases.


def test_the_trainers_are_unchanged_on_good_data_and_sft_names_a_bad_sample(tmp_path):
    prompts = [f"w{10 + index} w{20 + index}" + " w5" * (index % 3) for index in range(4)]
    jobs = {
        "SFT": (token_rows(), {}),
        "DPO": ([{"prompt": prompt, "chosen": " w7 w8", "rejected": " w9"} for prompt in prompts], {}),
        "KTO": ([{"prompt": prompt, "completion": " w7", "label": "w5" in prompt} for prompt in prompts], {}),
        "GRPO": ([{"prompt": prompt} for prompt in prompts[:2]], {"num_generations": 2, "max_completion_length": 4}),
    }
    stock = {kind: train(kind, rows, tmp_path, **options) for kind, (rows, options) in jobs.items()}
    for rows in (token_rows(bad_row=7), token_rows(mask=-1)):
        assert train("SFT", rows, tmp_path).isfinite().all()

    gpuguard.install()
    for kind, (rows, options) in jobs.items():
        assert torch.equal(train(kind, rows, tmp_path, **options), stock[kind]), kind

    error = error_of(train, "SFT", token_rows(bad_row=7), tmp_path)
    assert "trl_chunked_logprob got target 60000, but the input has 64 classes" in str(error)
    assert (error.sample, error.position[1], error.caller[0]) == (7, 6, __file__)

    error = error_of(train, "SFT", token_rows(mask=-1), tmp_path)
    assert (error.value, error.position) == (-1, (0, 1))
    error = error_of(train, "SFT", token_rows(mask=-1)[::5], tmp_path)  # Rows of one length have no -100.
    assert "marks labels to skip" in error.hint
    assert "add 1" not in error.hint

    error = error_of(train, "SFT", token_rows(bad_row=7), tmp_path, packing=True, max_length=32)
    assert error.value == 60000


@pytest.mark.gpu
def test_the_function_itself_on_each_device_and_under_torch_compile():
    from trl.kernels import ChunkedLogProbFunction

    def score(targets):
        hidden = torch.ones(len(targets), 4, device=targets.device)
        weight = torch.ones(VOCABULARY, 4, device=targets.device)
        return ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, 32)[0]

    def compiled():
        graphs = []
        torch.compiler.reset()
        scores = torch.compile(score, backend=lambda graph, _: graphs.append(graph) or graph)(good)
        return scores.tolist(), [len(graph.graph.nodes) for graph in graphs]

    good = torch.tensor([0, -100, VOCABULARY - 1])
    stock = compiled()
    assert score(torch.tensor([0, VOCABULARY])).isfinite().all()

    gpuguard.install()
    assert compiled() == stock
    assert score(good).tolist() == stock[0]
    assert not len(score(good[:0]))
    for mode in ("strict", "deferred", "record"):
        gpuguard.install(mode=mode)
        for device in ("cpu", "cuda"):
            for value in (-1, VOCABULARY):
                assert error_of(score, torch.tensor([0, value], device=device)).position == (1,)


def test_the_padding_of_a_head_holds_no_classes():
    from trl.kernels import ChunkedLogProbFunction

    def score(target):
        options = (1.0, 8, None, 1.0, ("log_probs",), None, None, 10)
        return ChunkedLogProbFunction.apply(torch.ones(1, 4), torch.ones(16, 4), None, torch.tensor([target]), *options)

    score(12)
    gpuguard.install()
    score(9)
    with pytest.raises(OutOfRangeError, match="target 12, but the input has 10 classes"):
        score(12)
