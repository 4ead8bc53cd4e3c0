"""Real detectors use class labels as indices. With one class 91 of 80, the hint must treat it as a label."""

import os
import re

import pytest
import torch
from helpers import needs
from torch.utils.data import DataLoader

import gpuguard

pytestmark = [pytest.mark.slow, pytest.mark.gpu]


def annotations(key, boxes):
    dataset = [
        (torch.zeros(3, 32, 32), {key: torch.tensor([index, 79 - index]), "boxes": torch.tensor(boxes)})
        for index in range(28)
    ]
    dataset[25][1][key][1] = 91
    return dataset


def train(loss_of, dataset):
    losses = []
    for images, targets in DataLoader(dataset, 2, collate_fn=lambda samples: tuple(zip(*samples, strict=True))):
        on_gpu = [{name: value.cuda() for name, value in target.items()} for target in targets]
        losses.append(loss_of(torch.stack(images).cuda(), on_gpu).item())
    return torch.tensor(losses)


def follow_the_hint(model, loss_of, dataset):
    torch.optim.SGD(model.parameters())  # From now on, the bare line watches x[index].
    with pytest.raises(gpuguard.OutOfRangeError) as caught:
        train(loss_of, dataset)
    error = caught.value
    assert (error.value, error.sample) == (91, 25)
    assert error.caller[0] == __file__ and error.lineno
    assert error.hint.startswith("These indices may be class labels. Few values are bad and 12 earlier batches")
    call = re.search(r"gpuguard\.skip_bad\(.*?\)", str(error))[0]
    losses = train(loss_of, eval(call, {"gpuguard": gpuguard, "dataset": dataset}))
    assert len(losses) == 14 and losses.isfinite().all()

    gpuguard.uninstall()
    with pytest.raises(RuntimeError, match="device-side assert"):
        train(loss_of, dataset)


@needs("transformers", "scipy")
def test_detr():
    os.environ["HF_HUB_OFFLINE"] = "1"
    gpuguard.install()
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    backbone = ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic", out_indices=[1])
    sizes = {"layers": 1, "ffn_dim": 8, "attention_heads": 1}
    small = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    config = DetrConfig(backbone_config=backbone, d_model=8, num_queries=4, num_labels=80, **small)
    model = DetrForObjectDetection(config).cuda()
    dataset = annotations("class_labels", [[0.3, 0.3, 0.2, 0.2], [0.6, 0.6, 0.3, 0.3]])
    follow_the_hint(model, lambda images, targets: model(images, labels=targets).loss, dataset)


@needs("torchvision")
def test_retinanet():
    gpuguard.install()
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    backbone = torch.nn.Conv2d(3, 4, 8, stride=8)
    backbone.out_channels = 4
    anchors = AnchorGenerator(sizes=((12,),), aspect_ratios=((1.0,),))
    model = RetinaNet(backbone, 80, min_size=32, max_size=32, anchor_generator=anchors).cuda()
    dataset = annotations("labels", [[2.0, 2, 14, 14], [16, 16, 30, 30]])
    follow_the_hint(model, lambda images, targets: sum(model(list(images), targets).values()), dataset)
