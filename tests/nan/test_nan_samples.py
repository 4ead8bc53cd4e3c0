"""A finding names the right sample, or says that it is unsure. It never names a wrong one plainly."""

import pytest
import torch
import torch.nn.functional as F
from nan_checks import error_of, rows
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader, Dataset, TensorDataset

import gpuguard


def dataset(bad=(13,), shape=(6,), value=torch.nan):
    torch.manual_seed(0)
    x = torch.randn(32, *shape)
    x[bad,] = value
    return TensorDataset(x, torch.randint(50, (32,)))


def first_error(batches, loss_of=None, inputs=6):
    model = nn.Linear(inputs, 50)
    loss_of = loss_of or (lambda model, x, y: F.cross_entropy(model(x), y))
    gpuguard.install(nan="raise")
    return error_of(lambda: [loss_of(model, *batch).backward() for batch in batches()])


def test_the_file_is_named():
    class Clips(Dataset):
        def __len__(self):
            return 32

        def __getitem__(self, index):
            return {"audio": torch.full((6,), 1 / (index - 13) if index != 13 else torch.nan), "path": f"{index}.wav"}

    def loss_of(model, batch):
        return model(batch["audio"]).square().mean()

    error = first_error(lambda: zip(DataLoader(Clips(), 4, shuffle=True)), loss_of)
    assert (error.sample, error.source) == (13, "13.wav")


def test_a_trainer_that_fetches_ahead_gets_the_batch_that_it_used():
    assert first_error(lambda: list(DataLoader(dataset(), 4, shuffle=True))).sample == 13


def test_a_collate_function_may_reverse_the_rows():
    def reverse(samples):
        return torch.utils.data.default_collate(samples[::-1])

    assert first_error(lambda: DataLoader(dataset(), 4, collate_fn=reverse)).sample == 13


def test_several_bad_samples_are_all_named():
    error = first_error(lambda: DataLoader(dataset(bad=(12, 14)), 4))
    assert (error.sample, rows(error)["sample"]) == (None, "one of dataset[12], dataset[14]")


def flipped_by_the_loop(model, x, y):
    return F.cross_entropy(model(x.flip(0)).exp(), y.flip(0))


def flipped_by_the_model(model, x, y):
    scores = model(x.nan_to_num()).abs() * x[:, :1].isfinite()
    return F.cross_entropy(scores.flip(0).log(), y)


THE_BATCH = "perhaps one of dataset[12], dataset[13], dataset[14], dataset[15]"


def assert_is_only_a_candidate(error):
    finding = gpuguard.findings()[-1]
    assert (error.sample, finding.sample) == (None, None), error
    assert 13 in finding.candidates and rows(error)["sample"].startswith("perhaps ")


def test_rows_that_the_model_reorders_give_only_the_batch():
    error = first_error(lambda: DataLoader(dataset(), 4), flipped_by_the_model)
    assert (error.sample, rows(error)["sample"]) == (None, THE_BATCH)


def test_a_nan_that_marks_a_missing_value_does_not_make_its_sample_a_suspect():
    x, y = dataset(bad=()).tensors
    x[13] = 0
    missing = torch.tensor([torch.nan, 0, 0, 0]).repeat(8)

    def loss_of(model, x, y, _):
        return F.cross_entropy(model((x / x.norm(dim=1, keepdim=True)).flip(0)), y.flip(0))

    error = first_error(lambda: DataLoader(TensorDataset(x, y, missing), 4), loss_of)
    assert rows(error)["sample"] == THE_BATCH


ORDER = [2, 0, 3, 1]
# The data needs no gradient, so none of these leaves a node in the graph.
REORDERING_LOOPS = {
    "flipped": flipped_by_the_loop,
    "sorted by length": lambda model, x, y: model(x[ORDER]).exp().mean(),
    "only the inputs": lambda model, x, y: F.cross_entropy(model(x.roll(1, 0)).exp(), y),
    "cutmix": lambda model, x, y: sum(F.cross_entropy(model(x[ORDER] / 2).exp(), own) for own in (y, y[ORDER])),
}


@pytest.mark.parametrize("value", [torch.nan, 1e4], ids=["in the data", "an overflow"])
@pytest.mark.parametrize("loop", REORDERING_LOOPS)
def test_a_loop_that_reorders_the_data_gets_no_innocent_sample(loop, value):
    error = first_error(lambda: DataLoader(dataset(value=value), 4), REORDERING_LOOPS[loop])
    if value == 1e4:
        assert_is_only_a_candidate(error)
    else:
        assert (error.sample, rows(error)["sample"]) == (13, "dataset[13]")


def test_a_flip_within_each_row_keeps_the_sample():
    error = first_error(lambda: DataLoader(dataset(), 4), lambda model, x, y: F.cross_entropy(model(x.flip(1)), y))
    assert error.sample == 13


def routed_to_an_expert(model, x, y):
    """Four of the eight tokens go to this expert, and the batch has four samples."""
    tokens = model(x).flatten(0, 1)
    chosen = torch.tensor([6, 7, 2, 0])
    mixed = torch.zeros_like(tokens).index_add(0, chosen, tokens[chosen].abs().exp())
    return F.cross_entropy(mixed.view(4, 2, 50).mean(1), y)


def packed(model, x, y):
    tokens = pack_padded_sequence(x, [1, 1, 1, 1], batch_first=True).data[ORDER]
    return F.cross_entropy(model(tokens).abs().exp(), y)


def summed_for_each_class(model, x, y):
    """There are as many classes as samples, and class 2 has no weight in the bad batch."""
    counts = torch.tensor([1.0, 1.0, x.abs().max() < 1e3, 1.0])
    scores = model(x.clamp(-1, 1)).mean(1)
    return F.cross_entropy(scores, y) + (scores[:, :4].sum(0) / counts).mean()


def sorted_by_score(model, x, y):
    return F.cross_entropy(model(x).mean(1).sort(0).values.abs().exp(), y)


def gathered(model, x, y):
    return F.cross_entropy(model(x).mean(1).gather(0, torch.tensor(ORDER)[:, None].expand(4, 50)).abs().exp(), y)


@pytest.mark.parametrize("loss_of", [routed_to_an_expert, packed, summed_for_each_class, sorted_by_score, gathered])
def test_rows_that_fit_the_batchs_size_by_chance_are_no_samples(loss_of):
    x, y = dataset(bad=(), shape=(2, 6)).tensors
    x[13, 0] = 1e4
    error = first_error(lambda: DataLoader(TensorDataset(x, y), 4), loss_of)
    assert_is_only_a_candidate(error)


def test_a_bad_gradient_in_rows_that_were_moved_is_no_sample():
    def loss_of(model, x, y):
        return (model(x) - model.bias)[ORDER].square().sum(1).sqrt().mean()

    error = first_error(lambda: DataLoader(dataset(value=0), 4), loss_of)
    assert error.op == "sqrt"
    assert_is_only_a_candidate(error)


@pytest.mark.parametrize("last", [torch.log, torch.sqrt])
@pytest.mark.parametrize("swap", [torch.t, lambda x: x.transpose(-1, -2), lambda x: x.permute(1, 0)])
def test_a_position_in_a_sequence_as_long_as_the_batch_is_no_sample(swap, last):
    def loss_of(model, x, y):
        return last(swap((model(x) - model.bias).square().sum(-1))).mean()

    x, y = dataset(bad=(), shape=(4, 6)).tensors
    x[13, 2] = 0
    assert_is_only_a_candidate(first_error(lambda: DataLoader(TensorDataset(x, y), 4), loss_of))


def test_picking_each_sequences_last_token_gives_the_batch():
    def loss_of(model, x, y):
        return F.cross_entropy(model(x)[torch.arange(4), torch.tensor([1, 0, 1, 1])].abs().exp(), y)

    x, y = dataset(bad=(), shape=(2, 6)).tensors
    x[13, 0] = 1e4
    assert_is_only_a_candidate(first_error(lambda: DataLoader(TensorDataset(x, y), 4), loss_of))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_the_hint_advises_an_audit_only_if_that_finds_the_sample(value):
    data = dataset(value=value)
    error = first_error(lambda: DataLoader(data, 4))
    assert error.sample == 13
    assert ("audit" in error.hint) == bool(gpuguard.audit(data).non_finite)


def test_a_samples_own_weight_is_no_class_weight():
    def loss_of(model, x, y):
        return F.binary_cross_entropy_with_logits(model(x[:, 1:].nan_to_num())[:, 0], y / 50, weight=x[:, 0])

    error = first_error(lambda: DataLoader(dataset(), 4), loss_of, inputs=5)
    assert error.sample == 13 and "came in with the data" in str(error)


def test_an_infinite_class_weight_is_not_put_down_to_the_dataset():
    weight = 1 / torch.zeros(50)
    error = first_error(lambda: DataLoader(dataset(bad=()), 4), lambda m, x, y: F.cross_entropy(m(x), y, weight))
    assert "the weight of nll_loss" in str(error) and "Clamp the counts" in error.hint and "audit" not in error.hint
    assert "sample" not in rows(error)


def test_a_row_of_a_weight_is_no_sample():
    def loss_of(model, x, y):
        weight = model.weight[:4]
        return F.cross_entropy(model(x), y) + (weight - weight[1]).abs().log().mean()

    error = first_error(lambda: DataLoader(dataset(bad=()), 4), loss_of)
    assert (error.op, error.sample) == ("log", None)


def test_with_nothing_to_recognise_the_batch_by_the_sample_is_only_probable():
    def loss_of(model, x, _):
        return model(x * 2).square().mean()

    assert_is_only_a_candidate(first_error(lambda: DataLoader(dataset(value=1e30), 4), loss_of))


def test_nor_is_the_newest_batch_taken_for_the_current_one():
    def fetching_one_ahead():
        batches = iter(DataLoader(dataset(value=1e30), 4))
        current = next(batches)
        for following in batches:
            yield current
            current = following

    error = first_error(fetching_one_ahead, lambda model, x, _: model(x * 2).square().mean())
    assert_is_only_a_candidate(error)


def test_a_sequence_first_model_gets_its_sample():
    def loss_of(model, x, y):
        return F.cross_entropy(model(x.transpose(0, 1).contiguous()).mean(0), y)

    x, y = dataset(bad=(), shape=(5, 6)).tensors
    x[13, 3, 0] = torch.nan
    assert first_error(lambda: DataLoader(TensorDataset(x, y), 4), loss_of).sample == 13


def test_a_language_model_with_a_frozen_embedding_is_recognised_by_its_shifted_labels():
    embedding = nn.Embedding(50, 6).requires_grad_(False)
    embedding.weight[49] = 1e38
    ids = torch.randint(49, (32, 5))
    ids[13, 1] = 49

    def loss_of(model, ids):
        logits = model(embedding(ids)).square()
        return F.cross_entropy(logits.flatten(0, 1), F.pad(ids, (0, 1), value=-100)[:, 1:].flatten())

    assert first_error(lambda: list(DataLoader(TensorDataset(ids), 4)), loss_of).sample == 13


def test_with_samples_off_there_is_still_the_row():
    gpuguard.install(nan="raise", samples=False)
    x, y = list(DataLoader(dataset(), 4))[3]
    error = error_of(F.cross_entropy(nn.Linear(6, 50)(x), y).backward)
    assert "sample" not in rows(error)
    assert "row 1 " in rows(error)["found"]
