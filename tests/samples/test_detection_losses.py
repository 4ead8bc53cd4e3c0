"""Real detection losses index with a box's class. The bare line names the sample of one that is out of range."""

import pytest
import torch
from helpers import flat, needs, notes
from recorded import Computed
from torch.utils.data import DataLoader

import gpuguard

pytestmark = [pytest.mark.slow, pytest.mark.gpu, needs("torchvision", "transformers", "scipy")]

ANCHORS = 60


def retinanet():
    from torchvision.models.detection.retinanet import RetinaNetClassificationHead

    head = RetinaNetClassificationHead(4, 1, 80)
    logits = torch.zeros(2, ANCHORS, 80, device="cuda", requires_grad=True)

    def loss_of(targets):
        # Each box is matched by several anchors, in no order, and most anchors are background.
        counts = [len(target["labels"]) for target in targets]
        matched = [(torch.randperm(ANCHORS) // 5 - (ANCHORS // 5 - count)).clamp(min=-1).cuda() for count in counts]
        return head.compute_loss(targets, {"cls_logits": logits}, matched)

    return loss_of, "labels"


def detr():
    import transformers
    from transformers.loss.loss_for_object_detection import ForObjectDetectionLoss

    config = transformers.PretrainedConfig(
        num_labels=80, class_cost=1, bbox_cost=5, giou_cost=2, eos_coefficient=0.1, auxiliary_loss=False,
        bbox_loss_coefficient=5, giou_loss_coefficient=2,
    )  # fmt: skip
    logits = torch.zeros(2, 12, 81, device="cuda", requires_grad=True)
    boxes = torch.rand(2, 12, 4, device="cuda")
    return lambda targets: ForObjectDetectionLoss(logits, targets, "cuda", boxes, config)[0], "class_labels"


def train(model, culprit, label):
    """Each image has one to four boxes, and the last of the culprit's has the label."""
    loss_of, field = model()

    def sample(index):
        labels = torch.randint(80, (1 + index % 4,))
        labels[-1] = label if index == culprit else labels[-1]
        return torch.zeros(1), {field: labels, "boxes": torch.rand(len(labels), 4), "path": f"images/{index}.jpg"}

    torch.manual_seed(0)
    for _, targets in DataLoader(Computed(400, sample), 2, collate_fn=lambda batch: tuple(zip(*batch, strict=True))):
        loss_of([{name: target[name].cuda() for name in (field, "boxes")} for target in targets]).backward()
        torch.cuda.synchronize()


@pytest.mark.parametrize("model", [retinanet, detr])
@pytest.mark.parametrize(("culprit", "label"), [(4, 91), (11, 91), (42, 81)])
def test_the_error_names_the_sample(model, culprit, label):
    gpuguard.install()
    with pytest.raises(gpuguard.OutOfRangeError) as caught:
        train(model, culprit, label)
    assert (caught.value.value, caught.value.sample, caught.value.source) == (label, culprit, f"images/{culprit}.jpg")


@pytest.mark.parametrize("model", [retinanet, detr])
def test_so_does_the_note_once_the_line_is_only_recorded(model):
    gpuguard.install()
    with pytest.raises(RuntimeError, match="device-side assert") as caught:
        train(model, 222, 91)
    gpuguard._session.session.annotate(caught.value)
    assert "dataset[222], images/222.jpg" in flat(" ".join(notes(caught.value)))
