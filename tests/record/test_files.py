"""A sample's file is a fact, a guess that is shown as a lookup, or left out. Finding it runs no code of the user's."""

import dataclasses
import json
import pathlib

import numpy as np
import pytest
import torch
from helpers import needs
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

import gpuguard
from gpuguard._diagnose.files.files import File, carried_file, carried_id, class_names, find_file, is_derived, row_id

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
    assert find_file(Listed(), 5) == File("dataset.paths[5] is masks/5.png", "masks/5.png")
    report = gpuguard.audit(Listed(), 2)
    assert report.bad[0].source == "masks/5.png"
    assert "dataset[5], dataset.paths[5] is masks/5.png: label 38" in str(report)


def test_a_path_that_the_sample_carries_is_a_fact():
    assert find_file([{"file": name, "label": 0} for name in names()], 5).text == "masks/5.png"
    assert carried_file({"image": "a/img (1).png", "text": "Please open notes.txt"}).text == "a/img (1).png"
    assert carried_file({"image": "1.jpg", "mask": "1.png"}).text == "1.png"
    assert carried_file({"image": "1.jpg", "mask": "1.png"}, every_file=True).text == "1.jpg, 1.png"
    assert carried_file({"author": "me@mail.com"}) is None
    assert carried_id({"text": "...", "id": "a\nb"}) == r"a\nb"
    assert carried_id({"text": "..."}) is None


def test_an_index_that_is_passed_on_unchanged_keeps_the_guess():
    class Converting(Listed):
        def __getitem__(self, index):
            if torch.is_tensor(index):
                index = index.tolist()
            return self.load(int(index))

    class Inheriting(Listed):
        def __getitem__(self, index):
            return super().__getitem__(index)

    class WithPartner(Listed):
        def __getitem__(self, index):
            return self.load(index), self.load(np.random.randint(SIZE))

    class Preloaded(Listed):
        def __getitem__(self, index):
            return self.classes[self.labels[index]]

    for kind in (Converting, Inheriting, WithPartner, Preloaded):
        assert find_file(kind(classes=["a", "b"]), 5).path == "masks/5.png", kind


def test_there_is_no_guess_where_the_index_is_visibly_mapped():
    class Rebinding(Listed):
        def __getitem__(self, index):
            index -= 1
            return self.load(index)

    class Computing(Listed):
        def __getitem__(self, index):
            return 0, self.labels[index * 7 % SIZE]

    class Delegating(Listed):
        def __getitem__(self, index):
            return self.load(SIZE - 1 - index)

    class Inheriting(Listed):
        def __getitem__(self, index):
            return super().__getitem__(index - 1)

    class Retrying(Listed):
        def __getitem__(self, index):
            return self[0] if index == 1 else self.load(index)

    class Interleaved(ConcatDataset):
        def __getitem__(self, index):
            return self.datasets[index % 2][index // 2]

    for dataset in (Rebinding(), Computing(), Delegating(), Inheriting(), Retrying(), Interleaved([Listed()] * 2)):
        assert find_file(dataset, 1) is None, dataset


class Wrapper(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(["list", "array", "tensor", "concat", "wrap"]), max_size=4), st.randoms())
def test_a_lookup_is_true_and_names_the_file_that_is_read(layers, random):
    assume(layers.count("wrap") < 4)  # The search goes no deeper into the user's own wrappers.
    dataset = Listed()
    for number, layer in enumerate(layers):
        if layer == "concat":
            dataset = ConcatDataset([Listed(paths=names(f"{number}/{{}}.png")), dataset])
        elif layer == "wrap":
            dataset = Wrapper(dataset)
        else:
            indices = random.choices(range(-len(dataset), len(dataset)), k=9)
            dataset = Subset(dataset, {"list": list, "array": np.array, "tensor": torch.tensor}[layer](indices))
    index = random.randrange(len(dataset))
    file = find_file(dataset, index)
    expression, path = file.text.split(" is ")
    assert eval(expression) == path == file.path == dataset[index][0]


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
            assert row_id(outer, index) is None
        assert class_names(outer) is None and not is_derived(outer)
    assert not calls


@pytest.mark.parametrize(
    "name",
    ["caf\udce9.png", "a\n  hint  b.png", "\x1b[2Ja.png", pathlib.Path("a" * 99_999), "img (1).png"],
    ids=["latin-1", "newline", "escape", "huge", "spaces"],
)
def test_any_name_is_one_printable_piece(name):
    dataset = TensorDataset(torch.zeros(2), torch.tensor([0, 38]))
    dataset.items = ["0.png", name]
    report = gpuguard.audit(dataset, 2)
    assert report.bad[0].source == str(name)
    assert str(report.bad[0]).isprintable() and len(str(report.bad[0])) < 400


def test_an_unreadable_sample_lists_every_file():
    class Unreadable(Listed):
        def __getitem__(self, index):
            raise OSError(self.images[index] + self.masks[index])

    dataset = Unreadable(images=names("{}.jpg"), masks=names("{}.png"))
    assert gpuguard.audit(dataset, 2).bad[3].source == "3.jpg, 3.png"


def test_rows_of_other_kinds():
    @dataclasses.dataclass
    class Item:
        mask: str

    assert find_file(Listed(paths=list(map(Item, names()))), 5).text == "dataset.paths[5].mask is masks/5.png"
    pairs = np.array([names("images/{}.jpg"), names()]).T
    assert find_file(Listed(paths=pairs), 5).text == "dataset.paths[5][1] is masks/5.png"
    assert find_file(Listed(), SIZE) is None and find_file(Listed(), "key") is None


@needs("pandas")
def test_a_pandas_table_is_read_as_the_dataset_reads_it():
    import pandas

    class ByLabel(Listed):
        def __getitem__(self, index):
            return self.table["path"][index]

    class ByPosition(Listed):
        def __getitem__(self, index):
            return self.table.iloc[index].path

    table = pandas.DataFrame({"path": names("{}.png")}).sample(frac=1, random_state=0)
    for dataset in (ByLabel(table=table), ByPosition(table=table)):
        expression, path = find_file(dataset, 5).text.split(" is ")
        assert eval(expression) == path == dataset[5]


@needs("torchvision", "timm")
@pytest.mark.slow
def test_the_files_of_torchvision_and_timm_are_facts(tmp_path):
    from PIL import Image
    from timm.data import ImageDataset
    from torchvision.datasets import ImageFolder, VOCSegmentation, wrap_dataset_for_transforms_v2

    paths = [tmp_path / name / "img (1).png" for name in "abc"]
    for path in paths:
        path.parent.mkdir()
        Image.new("L", (2, 2)).save(path)
    folder = ImageFolder(tmp_path)
    for dataset in (folder, wrap_dataset_for_transforms_v2(folder), ImageDataset(str(tmp_path))):
        assert find_file(Subset(dataset, [2]), 0) == (str(paths[2]), str(paths[2]))
    assert class_names(Subset(ConcatDataset([folder, folder]), [0])) == ("a", "b", "c")
    assert class_names(ConcatDataset([folder, Listed(classes=["c"])])) is None

    splits = tmp_path / "VOCdevkit/VOC2012/ImageSets/Segmentation"
    splits.mkdir(parents=True)
    (splits / "train.txt").write_text("x\ny\n")
    assert find_file(VOCSegmentation(tmp_path), 1).text == str(tmp_path / "VOCdevkit/VOC2012/SegmentationClass/y.png")


@needs("torchvision", "pycocotools")
@pytest.mark.slow
def test_the_image_of_a_coco_sample(tmp_path):
    from PIL import Image
    from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2

    class AddsToTheTarget(CocoDetection):
        def __getitem__(self, index):
            image, annotations = super().__getitem__(index)
            return image, {"image_id": self.ids[index], "annotations": annotations}

    class Reversed(CocoDetection):
        def __getitem__(self, index):
            return super().__getitem__(2 - index)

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
    assert find_file(AddsToTheTarget(tmp_path, annotations), 2) == (lookup, "139.png")
    assert find_file(Reversed(tmp_path, annotations), 2) is None
    assert find_file(HasNoIndex(), 1) == ("dataset.paths[1] is b.png", "b.png")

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
    assert not is_derived(table) and not is_derived(table.with_format("torch"))
    for derived in [
        table.shuffle(seed=0),
        table.filter(lambda row: row["id"] != "row-0"),
        table.select(range(3, 9)),
        table.map(lambda rows: {name: column[1:] for name, column in rows.items()}, batched=True),
    ]:
        hidden = Subset(derived.with_transform(lambda rows: 1 / 0), [2])
        assert is_derived(hidden)
        assert (row_id(hidden, 0), find_file(hidden, 0).text) == (derived[2]["id"], derived[2]["mask"])
