import pytest

from detection.utils.errors import format_count, suggest_closest

FLAGS = ["--json", "--seed", "--resume", "--img-size", "--weight-decay", "--iou-threshold", "--score-threshold"]


@pytest.mark.parametrize(
    ("name", "known_names", "expected"),
    [
        ("--jsno", FLAGS, "--json"),
        ("--imgsz", FLAGS, "--img-size"),
        ("--iou_treshold", FLAGS, "--iou-threshold"),
        ("--iou", FLAGS, "--iou-threshold"),
        ("lrr", ["lr", "flip"], "lr"),
        ("epoch", ["epoch_repeats", "epochs"], "epochs"),
        ("Circel", ["square", "circle"], "circle"),
    ],
)
def test_misspelled_or_partial_name_is_suggested(name, known_names, expected):
    assert suggest_closest(name, known_names) == f" Did you mean {expected!r}?"


@pytest.mark.parametrize("name", ["--conf", "--resize", "--weights", "--nms-threshold", "--save", "--", ""])
def test_unrelated_name_is_not_suggested(name):
    assert suggest_closest(name, FLAGS) == ""


def test_format_count_pluralizes():
    assert [format_count(1, "class"), format_count(0, "class"), format_count(1200, "image")] == [
        "1 class",
        "0 classes",
        "1,200 images",
    ]
