"""`skip_bad` and `audit` on streams: plain ones, resumable ones, webdataset's and Hugging Face's."""

import io
import itertools
import pickle

import pytest
import torch
from bad_datasets import ShardedStream, Stream, skipped
from helpers import flat, needs, notes
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

import gpuguard

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")


def test_a_stream_keeps_its_length(caplog):
    def records():
        labels = [38, 0, 38, 38, 1, 2, 38]
        return [{"id": f"r{row}", "file": f"{row}.wav", "label": label} for row, label in enumerate(labels)]

    raw = Stream(records())
    dataset = gpuguard.skip_bad(raw, 3, training=True)
    assert isinstance(dataset, IterableDataset) and not hasattr(dataset, "__len__")
    # A collate function may take its samples apart, so each replacement must be a copy.
    assert [record.pop("label") for record in dataset] == [0, 0, 1, 1, 1, 2, 0]
    raw.samples = records()[::-1]
    assert len(list(dataset)) == 7
    assert len(caplog.messages) == 4
    assert caplog.messages[1] == "gpuguard: skip_bad replaced sample 2 of the stream, id r2, 2.wav: label 38"
    with pytest.raises(RuntimeError, match="no good one"):
        list(gpuguard.skip_bad(Stream([38]), 3, training=True))


def test_an_exception_is_a_bad_sample_only_if_the_stream_goes_on():
    assert list(gpuguard.skip_bad(map(int, ["1", "x", "2"]), 3, training=True)) == [1, 2, 2]
    generator = Stream(map(int, ["1", "x", "2"]))
    around_a_generator = map(abs, Stream(map(int, ["1", "x", "2"])))
    for stream in (generator, around_a_generator):
        with pytest.raises(ValueError, match="invalid literal"):
            list(gpuguard.skip_bad(stream, 3, training=True))


def test_for_evaluation_bad_samples_are_left_out_and_no_length_is_claimed():
    class Sized(Stream):
        def __len__(self):
            return len(self.samples)

    raw = Sized([38, 0, None, 1, 2, 38])
    assert len(gpuguard.skip_bad(raw, 3, training=True)) == 6
    dataset = gpuguard.skip_bad(raw, 3, training=False)
    assert list(dataset) == [0, 1, 2] and not hasattr(dataset, "__len__")
    assert skipped()[0].message == "skip_bad left out sample 0 of the stream: label 38"
    with pytest.raises(ValueError, match="There is no field 'y'"):
        list(gpuguard.skip_bad(Stream([{"x": 0}]), 3, key="y", training=False))


class Counting(IterableDataset):
    """It keeps its place in the dataset, as Hugging Face's streams do."""

    start = position = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < 12:
            self.position += 1
            yield self.position, 38 if self.position in (3, 4, 9) else 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


@needs("torchdata")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_job_resumes_between_a_repeat_and_its_original(workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def loader():
        return StatefulDataLoader(gpuguard.skip_bad(Counting(), 3, training=True), 3, num_workers=workers)

    first = loader()
    whole = [(rows.tolist(), pickle.dumps(first.state_dict())) for rows, _ in first]
    assert [rows for rows, _ in whole] == [[1, 2, 5], [5, 5, 6], [7, 8, 10], [10, 11, 12]]
    for step, (_, state) in enumerate(whole, 1):
        resumed = loader()
        resumed.load_state_dict(pickle.loads(state))
        assert [rows.tolist() for rows, _ in resumed] == [rows for rows, _ in whole[step:]]


def png():
    Image.effect_noise((16, 16), 50).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def shards(tmp_path):
    """Two shards of 20 samples. Sample 7 has a stray label, and the image of sample 27 is corrupt."""
    import webdataset

    paths = [str(tmp_path / f"{shard}.tar") for shard in range(2)]
    for shard, path in enumerate(paths):
        with open(path, "wb") as file, webdataset.TarWriter(file) as writer:
            for row in range(20 * shard, 20 * shard + 20):
                image = b"no image" if row == 27 else png()
                writer.write({"__key__": f"k{row}", "png": image, "index": row, "cls": 38 if row == 7 else row % 3})
    return paths


@needs("webdataset")
def test_the_check_stays_where_it_is_in_a_webdataset_chain(shards):
    import webdataset

    raw = webdataset.WebDataset(shards[0], shardshuffle=False).decode()
    dataset = gpuguard.skip_bad(raw, 3, key="cls", training=True).to_tuple("index", "cls").batched(10)
    for copy in (dataset, pickle.loads(pickle.dumps(dataset))):
        assert isinstance(copy, webdataset.WebDataset)
        assert [int(row) for rows, _ in copy for row in rows] == [*range(7), 8, *range(8, 20)]
    assert 38 in [sample["cls"] for sample in raw]


@needs("webdataset")
@pytest.mark.filterwarnings("ignore:.*DecodingError")
def test_following_the_advice_gets_past_a_corrupt_image_in_a_webdataset(shards):
    import webdataset

    raw = webdataset.WebDataset(shards, shardshuffle=False)
    advice = "pass handler=webdataset.warn_and_continue"
    report = gpuguard.audit(raw.decode("pil"), 3, key="cls", num_workers=2)
    assert not report.complete and advice in flat(report)
    with pytest.raises(Exception, match="") as raised:
        list(gpuguard.skip_bad(raw.decode("pil"), 3, key="cls", training=False))
    assert advice in notes(raised.value)[0]

    followed = raw.decode("pil", handler=webdataset.warn_and_continue)
    report = gpuguard.audit(followed, 3, key="cls", num_workers=2)
    assert report.complete and str(report).startswith("1 of 39 samples") and report.bad[0].id == "k7"
    assert len(list(gpuguard.skip_bad(followed, 3, key="cls", training=False))) == 38


@needs("datasets")
@pytest.mark.slow
def test_following_the_advice_gets_past_a_corrupt_image_in_a_hugging_face_stream():
    import datasets

    images = [{"bytes": b"no image" if row == 27 else png(), "path": None} for row in range(40)]
    table = datasets.Dataset.from_dict({"id": [f"r{row}" for row in range(40)], "image": images, "label": [0] * 40})
    raw = table.cast_column("image", datasets.Image()).to_iterable_dataset(num_shards=2)
    advice = "turn decoding off with dataset.decode(False)"
    report = gpuguard.audit(raw, 3)
    assert not report.complete and advice in flat(report)
    with pytest.raises(OSError, match="cannot identify") as raised:
        list(gpuguard.skip_bad(raw, 3, training=True))
    assert advice in notes(raised.value)[0]

    def decode(row):
        try:
            return {"image": Image.open(io.BytesIO(row["image"]["bytes"])).convert("RGB")}
        except OSError:
            return {"label": None}

    followed = raw.decode(False).map(decode)
    report = gpuguard.audit(followed, 3, num_workers=2)
    assert report.complete and str(report).startswith("1 of 40 samples") and report.bad[0].id == "r27"
    assert len(list(gpuguard.skip_bad(followed, 3, training=True))) == 40


def test_an_audit_that_stops_early_says_so_first_and_concludes_nothing():
    def rows():
        yield from (38 if row % 200 == 7 else row % 3 for row in range(5000))
        raise OSError("image file is truncated")

    report = gpuguard.audit(rows(), 3)
    headline, conclusion = str(report).splitlines()[0], flat(report).partition("conclusion")[2]
    assert not report.complete and not pickle.loads(pickle.dumps(report)).complete and "incomplete" in headline
    assert "nothing is known" in conclusion and "truncated" in conclusion and "fit the class count" not in conclusion


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_an_audit_reads_a_stream_with_workers_as_a_loader_does(workers):
    rows = [{"id": row, "label": torch.tensor([38 if row % 500 == 7 else 1])} for row in range(1600)]
    raw = ShardedStream(rows)
    order = [
        sample["id"] for sample in DataLoader(raw, None, num_workers=workers, collate_fn=lambda row: {"id": row["id"]})
    ]
    report = gpuguard.audit(raw, 3, num_workers=workers)
    assert [(bad.sample, bad.id) for bad in report.bad] == [(order.index(row), str(row)) for row in range(7, 1600, 500)]
    assert report.counts == {1: 1596, 38: 4} and "dataset[7], id 7: label 38" in str(report)
    with pytest.raises(ValueError, match="no field 'y'"):
        gpuguard.audit(Stream(itertools.repeat({"x": 0})), 3, key="y", num_workers=workers)


def test_a_stream_that_every_worker_reads_whole_is_counted_once():
    report = gpuguard.audit(Stream([(row, row % 4) for row in range(8)]), 3, num_workers=2)
    assert str(report).startswith("2 of 8 samples") and "does not split itself" in flat(report)


def test_workers_whose_samples_begin_alike_are_not_taken_for_repeats():
    rows = [0.0] * 40
    rows[31] = torch.nan
    report = gpuguard.audit(ShardedStream(rows), num_workers=2)
    assert str(report).startswith("0 of 40 samples") and [each.sample for each in report.non_finite] == [31]
