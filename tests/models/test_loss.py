import pytest
import torch
from torchvision.ops import box_iou, complete_box_iou_loss

from detection.config import make_config
from detection.models.boxes import compute_ciou_terms
from detection.models.yolov2 import Yolo
from detection.models.yolov2.anchors import PAPER_ANCHORS
from detection.models.yolov2.grid import AnchorGrid
from detection.models.yolov2.loss import assign_slots, compute_yolo_loss

ANCHORS = torch.tensor(PAPER_ANCHORS * 416, dtype=torch.float32)
STRIDES = torch.tensor([16, 16, 32, 32, 32])
WIDTH = 512
HEIGHT = 416
GRID = AnchorGrid(ANCHORS, STRIDES, WIDTH, HEIGHT)
SLOTS = [
    (anchor, x, y)
    for anchor, stride in enumerate(STRIDES)
    for y in range(HEIGHT // stride)
    for x in range(WIDTH // stride)
]


def make_random_targets(image_count, object_count, seed=0):
    torch.manual_seed(seed)
    centers = torch.rand(image_count, object_count, 2) * torch.tensor([WIDTH, HEIGHT])
    sizes = torch.rand(image_count, object_count, 2) * 200 + 4
    return torch.cat([centers - sizes / 2, centers + sizes / 2], -1), torch.randint(20, (image_count, object_count))


def make_perfect_outputs(boxes, labels):
    """Invert the box decoding in each slot that is assigned to an object."""
    head_outputs = torch.zeros(len(boxes), len(SLOTS), 25)
    head_outputs[..., 4] = -30
    slots, is_assigned = assign_slots(GRID, len(SLOTS), boxes, labels)
    for batch_index, candidate in is_assigned.nonzero().tolist():
        slot = slots[batch_index, candidate]
        box = boxes[batch_index, candidate // 15]
        slot_outputs = head_outputs[batch_index, slot]
        anchor, *cell = SLOTS[slot]
        slot_outputs[:2] = torch.logit(((box[:2] + box[2:]) / (2 * STRIDES[anchor]) - torch.tensor(cell) + 0.5) / 2)
        slot_outputs[2:4] = torch.log((box[2:] - box[:2]) / ANCHORS[anchor])
        slot_outputs[4] = slot_outputs[5 + labels[batch_index, candidate // 15]] = 30
    return head_outputs


@pytest.mark.parametrize("object_count", [1, 2, 7, 150])
def test_the_loss_is_zero_at_a_perfect_prediction(object_count):
    boxes, labels = make_random_targets(2, object_count)
    loss_dict = compute_yolo_loss(make_perfect_outputs(boxes, labels), GRID, boxes, labels)
    assert [float(value) for value in loss_dict.values()] == pytest.approx([0, 0, 0], abs=1e-3)
    assert compute_yolo_loss(make_perfect_outputs(boxes, labels), GRID, boxes + 3, labels)["box"] > 0.02


def test_a_perfect_prediction_decodes_to_its_objects():
    boxes, labels = make_random_targets(1, 6)
    model = Yolo(make_config("yolov2-demo", {"nms_iou": 0.9}), "abcdefghijklmnopqrst", anchors=ANCHORS.tolist())
    model.strides = STRIDES
    model.forward = lambda _: make_perfect_outputs(boxes, labels)
    (detections,) = model.detect(torch.empty(1, 3, HEIGHT, WIDTH))
    iou, matches = box_iou(boxes[0], detections[:, :4]).max(1)
    assert len(detections) == 6
    assert iou.min() > 0.999
    assert detections[matches, 5].tolist() == labels[0].tolist()


def test_padding_changes_nothing_and_empty_images_train():
    boxes, labels = make_random_targets(2, 3)
    head_outputs = torch.randn(2, len(SLOTS), 25, requires_grad=True)
    padded = torch.cat([boxes, torch.zeros(2, 4, 4)], 1), torch.cat([labels, torch.full((2, 4), -1)], 1)
    torch.testing.assert_close(
        compute_yolo_loss(head_outputs, GRID, *padded), compute_yolo_loss(head_outputs, GRID, boxes, labels)
    )
    sum(compute_yolo_loss(head_outputs, GRID, torch.zeros(2, 1, 4), torch.full((2, 1), -1)).values()).backward()
    assert (head_outputs.grad[..., 4] > 0).all()
    assert not head_outputs.grad[..., :4].any()


def test_ciou_equals_torchvision():
    first, second = make_random_targets(2, 200)[0]
    iou, penalty = compute_ciou_terms(first, second)
    torch.testing.assert_close(1 - iou + penalty, complete_box_iou_loss(first, second), atol=1e-4, rtol=0)


def test_the_loss_does_not_synchronize_with_the_host():
    """Meta tensors have no values, so any read on the host raises."""
    head_outputs = torch.empty(2, len(SLOTS), 25, device="meta", requires_grad=True)
    boxes, labels = (tensor.to("meta") for tensor in make_random_targets(2, 3))
    grid = AnchorGrid(ANCHORS.to("meta"), STRIDES.to("meta"), WIDTH, HEIGHT)
    sum(compute_yolo_loss(head_outputs, grid, boxes, labels).values()).backward()
    assert head_outputs.grad.shape == head_outputs.shape
