"""A sample's file is a fact, a guess that is shown as a lookup, or left out. Finding it runs no code of the user's."""

import json
import pathlib

import numpy as np
import pytest
import torch
from helpers import needs
from hypothesis import given, settings
from hypothesis import strategies as st
from recorded import recorder
from torch.utils.data import ConcatDataset, DataLoader, Dataset, StackDataset, Subset, TensorDataset

import gpuguard
from gpuguard._diagnose.files.files import (
    File,
    carried_id,
    class_names,
    describe_dataset,
    file_in_sample,
    find_file,
    has_unknown_order,
)

SIZE = 24


def names(pattern="masks/{}.png"):
    return [pattern.format(row) for row in range(SIZE)]


class Listed(Dataset):
    def __init__(self, **attributes):
        self.paths = names()
        self.labels = [38 if row == 5 else 0 for row in range(SIZE)]
        vars(self).update(attributes)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.paths[index], self.labels[index]

    def load(self, row):
        return self.paths[row], self.labels[row]


def test_a_path_from_the_users_list_is_shown_as_a_lookup():
    assert find_file(Listed(), 5) == File("dataset.paths[5] is masks/5.png", None)

    class Preloaded(Listed):
        def __getitem__(self, index):
            return 0, self.labels[index]

    report = gpuguard.audit(Preloaded(), 2)
    assert report.bad[0].source is None
    assert "dataset[5], dataset.paths[5] is masks/5.png: label 38" in str(report)


def test_a_path_that_the_sample_carries_is_a_fact():
    assert find_file([{"file": name, "label": 0} for name in names()], 5).text == "masks/5.png"
    assert file_in_sample({"image": "a/img (1).png", "text": "Please open notes.txt"}).text == "a/img (1).png"
    assert file_in_sample({"image": "1.jpg", "mask": "1.png"}).text == "1.png"
    assert file_in_sample({"image": "1.jpg", "mask": "1.png"}, every_file=True).text == "1.jpg, 1.png"
    assert file_in_sample({"author": "me@mail.com"}) is None
    assert carried_id({"text": "...", "id": "a\nb"}) == r"a\nb"
    assert carried_id({"text": "..."}) is carried_id({"id": "What the patient said"}) is None


def test_a_list_that_cannot_go_with_the_samples_is_not_shown():
    shards = names("shards/{}.npy")[:9]
    assert find_file(Listed(paths=shards), 5) is None
    assert find_file(Listed(), 5, length=10 * SIZE) is None
    assert find_file(Listed(order=list(range(SIZE))[::-1]), 5) is None
    assert find_file(Listed(vocabulary=[0] * 99), 5, length=SIZE).text == "dataset.paths[5] is masks/5.png"


TEXTS = ["Seen on 03/04, and it was SECRET.", "The SECRET is in payroll.csv", "Open SECRET.png", "SECRET/no"]


@pytest.mark.parametrize("name", ["text", "body", "file_content", "reasoning_path", "image", "notes", 0])
def test_a_samples_text_is_never_taken_for_its_file(name):
    for text in TEXTS + ([] if name in ("reasoning_path", "image", 0) else ["SECRET.png"]):
        rows = [{name: text}] * SIZE
        assert file_in_sample(rows[0]) is find_file(rows, 5) is find_file(Listed(paths=rows), 5) is None, text


def test_a_name_with_spaces_is_a_file_if_it_is_on_the_disk(tmp_path):
    path = tmp_path / "my own scan?sig=1#2@3.txt"
    assert file_in_sample((0, str(path))) is None
    path.touch()
    assert file_in_sample((0, str(path))) == (str(path), str(path))


@pytest.mark.parametrize("kind", [str, pathlib.Path])
@pytest.mark.parametrize("url", ["https://me:SECRET@data.invalid/{}.jpg", "https://data.invalid/{}.jpg?sig=SECRET"])
def test_a_url_is_shown_without_its_secrets_and_is_then_no_source(url, kind):
    urls = list(map(kind, names(url)))
    for dataset in (Listed(paths=urls), [{"url": url} for url in urls]):
        file = find_file(dataset, 5)
        assert file.path is None and file.text.endswith("/data.invalid/5.jpg") and "SECRET" not in file.text
    assert find_file(names("s3://bucket/{}.jpg"), 5).path == "s3://bucket/5.jpg"


def test_a_length_is_given_only_where_it_is_a_fact():
    class Counted(Listed):
        def __len__(self):
            calls.append(1)
            return 7

    class Halved(list):
        __len__ = Counted.__len__

    calls = []
    assert (describe_dataset(Counted()), describe_dataset(Halved(range(14)))) == ("Counted", "Halved") and not calls
    assert describe_dataset(Subset(Counted(), [1, 2])) == "Subset (length 2)"
    assert describe_dataset(ConcatDataset([TensorDataset(torch.ones(3)), [1]])) == "ConcatDataset (length 4)"

    def lengths(**options):
        calls.clear()
        next(iter(DataLoader(Counted(), **options)))
        return len(calls)

    samplers = [{"batch_size": 2}, {"batch_size": 2, "shuffle": True}, {"batch_size": None}, {"sampler": [3]}]
    stock = [lengths(**options) for options in samplers]
    gpuguard.install()
    assert [lengths(**options) for options in samplers] == stock
    for options, length in zip(samplers, [7, 7, 7, None], strict=True):
        lengths(**options)
        assert recorder().deliveries()[0].source.length == length


def test_only_a_known_type_is_trusted_to_keep_the_order_of_a_batch():
    class Batched(Listed):
        def __getitems__(self, indices):
            return [self[index] for index in indices]

    assert has_unknown_order(Batched()) and has_unknown_order(Subset(Batched(), [0]))
    assert has_unknown_order(StackDataset(a=Listed(), b=Batched())) and has_unknown_order(Listed(), "__getitem__")
    assert not any(map(has_unknown_order, [Listed(), Subset(Listed(), [0])]))
    assert not has_unknown_order(TensorDataset(torch.ones(2)), "__getitem__")
    assert not has_unknown_order(Batched(__getitems__=None))

    class Forwarding(Wrapper):
        def __getattr__(self, name):
            return getattr(self.inner, name)

    assert has_unknown_order(Forwarding(Forwarding(Batched()))) and not has_unknown_order(Forwarding(Listed()))


class Wrapper(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(["list", "array", "tensor", "concat"]), max_size=4), st.randoms())
def test_a_lookup_is_true_and_names_the_file_that_is_read(layers, random):
    dataset = Listed()
    for number, layer in enumerate(layers):
        if layer == "concat":
            dataset = ConcatDataset([Listed(paths=names(f"{number}/{{}}.png")), dataset])
        else:
            indices = random.choices(range(-len(dataset), len(dataset)), k=9)
            dataset = Subset(dataset, {"list": list, "array": np.array, "tensor": torch.tensor}[layer](indices))
    index = random.randrange(len(dataset))
    file = find_file(dataset, index)
    expression, path = file.text.split(" is ")
    assert eval(expression) == path == dataset[index][0] and file.path is None
    assert find_file(Wrapper(dataset), index) is None


def test_none_of_the_users_code_runs():
    calls = []

    class Watched:
        def __getattribute__(self, name):
            calls.append(name)
            return object.__getattribute__(self, name)

        def __len__(self):
            calls.append("len")
            return SIZE

        def __getitem__(self, index):
            calls.append("getitem")

        def __fspath__(self):
            calls.append("fspath")

        def __index__(self):
            calls.append("index")

        @property
        def classes(self):
            calls.append("classes")

    class WatchedList(Watched, list):
        pass

    class WatchedDataset(Watched, Dataset):
        pass

    dataset = WatchedDataset()
    dataset.paths = names()
    dataset.masks = [Watched()] * SIZE
    dataset.targets = WatchedList(names())
    dataset.inner = WatchedDataset()
    datasets = [dataset, Listed(more=dataset, masks=dataset.masks), Subset(Listed(), Watched())]
    calls.clear()
    for outer in datasets:
        for index in (5, Watched()):
            find_file(outer, index)
        assert class_names(outer) is None
    assert not calls


@pytest.mark.parametrize(
    "name",
    ["caf\udce9.png", "a\n  hint  b.png", "\x1b[2Ja.png", pathlib.Path("a" * 99_999), "img (1).png"],
    ids=["latin-1", "newline", "escape", "huge", "spaces"],
)
def test_any_name_is_one_printable_piece(name):
    file = file_in_sample({"path": pathlib.Path(name)})
    assert file.path == str(name) and file.text.isprintable() and len(file.text) < 400


def test_rows_of_other_kinds():
    pairs = np.array([names("images/{}.jpg"), names()]).T
    assert find_file(Listed(paths=pairs), 5).text == "dataset.paths[5][1] is masks/5.png"
    assert find_file(Listed(), SIZE) is None and find_file(Listed(), "key") is None


@needs("pandas")
def test_a_pandas_table_is_looked_up_by_position():
    import pandas

    table = pandas.DataFrame({"path": names("{}.png")})
    assert find_file(Listed(paths=None, table=table), 5).text == "dataset.table.iloc[5]['path'] is 5.png"
    assert find_file(Listed(paths=None, table=table[::-1]), 5) == ("dataset.table.iloc[5]['path'] is 18.png", None)


@needs("torchvision", "timm")
@pytest.mark.slow
def test_the_files_of_torchvision_and_timm_are_facts(tmp_path):
    from PIL import Image
    from timm.data import ImageDataset
    from torchvision.datasets import (
        Food101,
        ImageFolder,
        OxfordIIITPet,
        VOCSegmentation,
        wrap_dataset_for_transforms_v2,
    )

    paths = [tmp_path / name / "img (1).png" for name in "abc"]
    for path in paths:
        path.parent.mkdir()
        Image.new("L", (2, 2)).save(path)
    folder = ImageFolder(tmp_path)
    for dataset in (folder, wrap_dataset_for_transforms_v2(folder), ImageDataset(str(tmp_path))):
        assert find_file(Subset(dataset, [2]), 0) == (str(paths[2]), str(paths[2]))
    folder.samples = folder.samples[::-1]  # This leaves `imgs` out of step.
    assert find_file(folder, 0, every_file=True).path == str(paths[2])
    assert describe_dataset(folder) == "ImageFolder (length 3)"
    assert class_names(Subset(ConcatDataset([folder, folder]), [0])) == ("a", "b", "c")
    assert class_names(ConcatDataset([folder, Listed(classes=["c"])])) is None

    splits = tmp_path / "VOCdevkit/VOC2012/ImageSets/Segmentation"
    splits.mkdir(parents=True)
    (splits / "train.txt").write_text("x\ny\n")
    assert find_file(VOCSegmentation(tmp_path), 1).text == str(tmp_path / "VOCdevkit/VOC2012/SegmentationClass/y.png")

    for name in ("meta", "images"):
        (tmp_path / "food-101" / name).mkdir(parents=True)
    (tmp_path / "food-101/meta/train.json").write_text(json.dumps({"pie": ["pie/1", "pie/2"]}))
    assert find_file(Food101(tmp_path), 1).path == str(tmp_path / "food-101/images/pie/2.jpg")

    pets = tmp_path / "oxford-iiit-pet"
    for name in ("annotations", "images"):
        (pets / name).mkdir(parents=True)
    (pets / "annotations/trainval.txt").write_text("pug_1 1 1 1\n")
    for target, file in [("category", "images/pug_1.jpg"), ("segmentation", "annotations/trimaps/pug_1.png")]:
        assert find_file(OxfordIIITPet(tmp_path, target_types=target), 0).path == str(pets / file)


@needs("torchvision", "pycocotools")
@pytest.mark.slow
def test_the_image_of_a_coco_sample(tmp_path):
    from PIL import Image
    from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2

    class AddsToTheTarget(CocoDetection):
        def __getitem__(self, index):
            image, annotations = super().__getitem__(index)
            return image, {"image_id": self.ids[index], "annotations": annotations}

    class HasNoIndex(CocoDetection):
        def __init__(self):
            self.ids, self.paths = [42, 9], ["a.png", "b.png"]

        def __getitem__(self, index):
            return self.paths[index], self.ids[index]

    # Each image is as wide as its id, which shows the file that a sample was read from.
    images = [{"id": id, "file_name": f"{id:03}.png"} for id in (42, 9, 139)]
    for image in images:
        Image.new("RGB", (image["id"], 2)).save(tmp_path / image["file_name"])
    (annotations := tmp_path / "train.json").write_text(json.dumps({"images": images, "annotations": []}))

    coco = CocoDetection(tmp_path, annotations)
    for dataset in (coco, Subset(coco, [2, 0, 1]), wrap_dataset_for_transforms_v2(coco)):
        for index in range(3):
            path = str(tmp_path / f"{dataset[index][0].width:03}.png")
            assert find_file(dataset, index) == (path, path)
    lookup = "dataset.coco.imgs[139]['file_name'] is 139.png"
    assert find_file(AddsToTheTarget(tmp_path, annotations), 2) == (lookup, None)
    assert find_file(HasNoIndex(), 1) == ("dataset.paths[1] is b.png", None)

    (tmp_path / "042.png").write_bytes(b"truncated")
    (bad,) = gpuguard.audit(coco, num_workers=0).bad
    assert (bad.sample, bad.source) == (1, str(tmp_path / "042.png"))


@needs("datasets")
@pytest.mark.parametrize("on_disk", [False, True])
def test_hugging_face(on_disk, tmp_path):
    import datasets

    table = datasets.Dataset.from_dict({"id": names("row-{}"), "mask": names()})
    if on_disk:
        table.to_json(tmp_path / "rows.json")
        table = datasets.Dataset.from_json(str(tmp_path / "rows.json"), cache_dir=str(tmp_path))
    for derived in [
        table.shuffle(seed=0),
        table.filter(lambda row: row["id"] != "row-0"),
        table.select(range(3, 9)),
        table.map(lambda rows: {name: column[1:] for name, column in rows.items()}, batched=True),
    ]:
        hidden = Subset(derived.with_transform(lambda rows: 1 / 0), [2])
        assert find_file(hidden, 0).text == derived[2]["mask"]


def test_a_signed_url_without_its_scheme_is_not_shown():
    assert file_in_sample({"path": "//host/a.jpg?sig=SECRET&name=a.jpg"}) is None
