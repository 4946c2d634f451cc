"""A --save-labels directory across replaced images, interruptions and labeling tools. No model is needed."""

import os
import re
import shlex
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from detection.api.check import check
from detection.api.prelabel import PrelabelWriter
from detection.cli.labeling_commands import format_labeling_commands
from detection.data import read_dataset
from detection.inference.detections import Detections, ImageOrigin
from detection.structures.instances import Instances
from detection.utils.errors import UserError

CLASS_NAMES = ("cat", "dog")
FORMATS = ["coco", "voc", "yolo"]


def write_image(path, level):
    """Write a BMP of one gray level. All have the same file size."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (100, 50), level).save(path, "BMP")
    return path


def read_gray_level(path):
    with Image.open(path) as image:
        return image.getpixel((0, 0))


def save_labels(directory, label_format, files):
    """Label each image with one box, whose left edge is the image's gray level."""
    writer = PrelabelWriter(directory, label_format, CLASS_NAMES, 0.5)
    for file in files:
        box = [read_gray_level(file), 10, 90, 40]
        instances = Instances.from_rows(1, [0], [box], [1], scores=0.6)
        writer.detections_by_file[file] = Detections(instances, CLASS_NAMES, ImageOrigin((100, 50), file))
    writer.write()


def read_gray_levels(directory):
    """Return each image's gray level, after checking that the image has its own label."""
    dataset = read_dataset(directory)
    levels = [read_gray_level(dataset.get_image_path(image_index)) for image_index in range(len(dataset))]
    np.testing.assert_allclose(dataset.boxes.xyxy, np.array([[level, 10, 90, 40] for level in levels]), atol=1e-4)
    return sorted(levels)


def read_files(directory):
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize("label_format", FORMATS)
def test_images_are_identified_by_content(tmp_path, label_format):
    output = tmp_path / "output"
    save_labels(output, label_format, [write_image(tmp_path / "camera/a.bmp", 1)])
    save_labels(output, label_format, [write_image(tmp_path / "camera/a.bmp", 2)])
    save_labels(output, label_format, [write_image(tmp_path / "camera/renamed.bmp", 1)])
    assert read_gray_levels(output) == [1, 2]


@pytest.mark.parametrize("label_format", FORMATS)
def test_label_of_deleted_image_is_not_reused(tmp_path, label_format):
    output = tmp_path / "output"
    save_labels(output, label_format, [write_image(tmp_path / "a.bmp", 1), write_image(tmp_path / "b.bmp", 2)])
    next(output.glob("*/a.bmp")).unlink()
    save_labels(output, label_format, [write_image(tmp_path / "a.bmp", 3)])
    dataset = read_dataset(output)
    left_edges = {}
    for image_index in range(len(dataset)):
        path = dataset.get_image_path(image_index)
        if path.exists():
            left_edges[read_gray_level(path)] = dataset.boxes.xyxy[dataset.boxes.get_image_slice(image_index)][0, 0]
    assert left_edges == pytest.approx({2: 2, 3: 3})


def test_symlinks_become_copies_unless_their_target_changed(tmp_path):
    output = tmp_path / "output"
    original = write_image(tmp_path / "a.bmp", 1)
    save_labels(output, "yolo", [original])
    symlink = output / "images/a.bmp"
    symlink.unlink()
    symlink.symlink_to(original)
    linked_at = symlink.lstat().st_mtime
    os.utime(original, (linked_at + 5, linked_at + 5))
    with pytest.raises(UserError, match="modified after it was labeled"):
        save_labels(output, "yolo", [original])
    os.utime(original, (linked_at - 5, linked_at - 5))
    save_labels(output, "yolo", [original])
    original.unlink()
    assert read_gray_levels(output) == [1]


@pytest.mark.slow
@pytest.mark.parametrize("label_format", FORMATS)
def test_retry_completes_a_write_that_was_interrupted_at_any_rename(tmp_path, monkeypatch, label_format):
    files = [write_image(tmp_path / f"camera/{level}.bmp", level) for level in (1, 2, 3)]
    save_labels(tmp_path / "expected", label_format, files)
    replace = Path.replace
    for failure_index in count():
        call_indices = count()

        def replace_or_interrupt(source, target, call_indices=call_indices, failure_index=failure_index):
            if next(call_indices) == failure_index:
                raise KeyboardInterrupt
            return replace(source, target)

        output = tmp_path / f"output{failure_index}"
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", replace_or_interrupt)
            try:
                save_labels(output, label_format, files)
                break
            except KeyboardInterrupt:
                (output / ".train.txt.0123abcd.partial").touch()  # as SIGKILL leaves it
        if label_format == "yolo":
            assert all((output / f"labels/{image.stem}.txt").exists() for image in output.glob("images/*"))
        save_labels(output, label_format, files)
        assert read_files(output) == read_files(tmp_path / "expected")
    assert failure_index > len(files)


@pytest.mark.parametrize(
    ("source", "keeps_label_map"),
    [("<annotation>Unknown</annotation><image>Unknown</image>", False), ("<database>Unknown</database>", True)],
    ids=["CVAT", "labelImg"],
)
def test_voc_round_trip_through_a_tool_loses_no_pixel(tmp_path, source, keeps_label_map):
    """Both tools keep the numbers and replace <source>. CVAT also writes its own label map."""
    output = tmp_path / "output"
    for level in (5, 6):
        save_labels(output, "voc", [write_image(tmp_path / f"{level}.bmp", level)])
    for path in output.glob("Annotations/*.xml"):
        path.write_text(re.sub("<source>.*</source>", f"<source>{source}</source>", path.read_text()))
    if not keeps_label_map:
        (output / "labelmap.txt").write_text("dog:::")
    assert read_gray_levels(output) == [5, 6]


def test_printed_commands_name_the_classes_and_every_suffix(tmp_path):
    files = [write_image(tmp_path / name, level) for level, name in enumerate(("a.JPG", "b.bmp"))]
    output = tmp_path / "my batch"
    save_labels(output, "yolo", files)
    lines = format_labeling_commands(output, "yolo")
    assert shlex.split(lines[1]) == ["labelImg", *(str(output / name) for name in ("images", "classes.txt", "labels"))]
    assert shlex.split(lines[3])[-2:] == ["--image-ext", ".JPG,.bmp"]
    assert format_labeling_commands(output, "yolo", "obb") == []

    output = tmp_path / "coco"
    for file in files:
        save_labels(output, "coco", [file])
    arguments = shlex.split(format_labeling_commands(output, "coco")[1])
    assert arguments[arguments.index("-i") + 1] == str(output / "annotations/instances_default2.json")
    assert arguments[-2:] == ["--image-root-url", "/data/local-files/?d=images"]


@pytest.mark.parametrize("label_format", FORMATS)
def test_check_accepts_a_directory_of_only_prelabels(tmp_path, label_format):
    files = [write_image(tmp_path / f"camera/{level}.bmp", level) for level in range(0, 80, 10)]
    save_labels(tmp_path / "output", label_format, files)
    result = check(tmp_path / "output")
    assert result["refusal"] is None
    assert [note["total"] for note in result["notes"] if "--labels-corrected" in note["action"]] == [8]
