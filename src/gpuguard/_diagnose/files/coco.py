"""Names the image of a COCO dataset's sample. Such a dataset lists ids, and keeps the names in pycocotools' index."""

import os
from typing import Any

from .filenames import ListedFile
from .introspect import as_integer, attributes_of, is_a, is_exactly, read_row

_TORCHVISION = "torchvision.datasets.coco"


def is_coco_ids(dataset: object, attribute: str) -> bool:
    """Return True for the image ids of torchvision's CocoDetection, or of a subclass that keeps pycocotools' index."""
    return attribute == "ids" and is_a(dataset, _TORCHVISION, "CocoDetection") and "coco" in attributes_of(dataset)


def list_coco_image(dataset: Any, position: int, expression: str) -> list[ListedFile]:
    """Return the image's file, if it has one. It is certain only if torchvision's own class opens it."""
    attributes = attributes_of(dataset)
    row = read_row(attributes["ids"], position)
    image_id = row if type(row) is str else as_integer(row)
    # dict's own `get` runs no code of a subclass, and adds no key to a defaultdict.
    image: dict[str, Any] = dict.get(attributes_of(attributes["coco"])["imgs"], image_id, {})
    name = str.__str__(dict.get(image, "file_name", ""))
    if not name:
        return []
    lookup = f"{expression}.coco.imgs[{image_id!r}]['file_name']"

    root = attributes["root"]
    has_plain_root = type(root) is str or is_exactly(root, "pathlib", "PosixPath", "WindowsPath")
    if has_plain_root and is_exactly(dataset, _TORCHVISION, "CocoDetection", "CocoCaptions"):
        return [ListedFile(os.path.join(root, name), lookup, is_certain=True)]
    return [ListedFile(name, lookup, is_certain=False)]
