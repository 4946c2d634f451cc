"""`predict --save-labels` with a trained model."""

import shutil

import numpy as np
import pytest
from PIL import Image

from detection.data import read_dataset

LABEL_FILE_PATTERNS = {"coco": "*/*.json", "voc": "*/a.xml", "yolo": "*/a.txt"}


@pytest.fixture
def inputs(shapes, tmp_path):
    """A directory with two images of the same name, and one image without objects."""
    directory = tmp_path / "inputs"
    for subdirectory, number in (("monday", 1), ("friday", 2)):
        (directory / subdirectory).mkdir(parents=True)
        shutil.copy(shapes / f"JPEGImages/synthetic_0000{number}.jpg", directory / subdirectory / "a.jpg")
    Image.new("RGB", (64, 48), "gray").save(directory / "blank.png")
    return directory


@pytest.mark.parametrize("label_format", LABEL_FILE_PATTERNS)
def test_labels_equal_the_detections_and_corrections_are_kept(trained_run, inputs, tmp_path, stratadet, label_format):
    output_directory = tmp_path / "labels"
    flags = ("--save-labels", output_directory, "--to", label_format)
    (inputs / "corrupt.jpg").write_text("not an image")
    stratadet("predict", trained_run.folder, inputs / "monday", *flags)
    (label_file,) = output_directory.glob(LABEL_FILE_PATTERNS[label_format])
    assert ("model-labelled" in label_file.read_text()) == (label_format != "yolo")
    corrected_content = label_file.read_bytes() + b"\n"
    label_file.write_bytes(corrected_content)
    stratadet("predict", trained_run.folder, inputs, *flags, status=1)
    assert label_file.read_bytes() == corrected_content

    dataset = read_dataset(output_directory)
    assert (len(dataset), dataset.issues) == (3, ())
    assert len(dataset.boxes)
    tolerance = 0.51 if label_format == "voc" else 0.02  # VOC labels are rounded to whole pixels
    for image_index in range(len(dataset)):
        detections = trained_run.model.predict(dataset.get_image_path(image_index))
        rows = dataset.boxes.get_image_slice(image_index)
        assert [dataset.class_names[label] for label in dataset.boxes.labels[rows]] == detections.names
        np.testing.assert_allclose(dataset.boxes.xyxy[rows], detections.boxes, atol=tolerance)
    ranking = (output_directory / "label_next.txt").read_text().splitlines()
    assert ranking == [str(inputs / "friday/a.jpg"), str(inputs / "blank.png")]


def test_labels_are_written_beside_images_in_the_output_directory(trained_run, inputs, stratadet):
    command = ("predict", trained_run.folder, inputs, "--save-labels", inputs, "--to", "yolo")
    (inputs / "monday/a.txt").write_text("0 .5 .5 .1 .1")
    assert "a.txt has class ids but no class list" in stratadet(*command, status=1)
    assert list(inputs.rglob("*.txt")) == [inputs / "monday/a.txt"]

    (inputs / "classes.txt").write_text("\n".join(trained_run.model.class_names))
    stratadet(*command, "--score-threshold", 1)
    assert read_dataset(inputs).boxes.counts_per_image.tolist() == [0, 0, 1]
    assert (inputs / "blank.txt").read_text() == ""

    for file in inputs.rglob("classes.txt"):
        file.write_text("other\nclasses\n")
    assert "other classes" in stratadet(*command, status=1)


def test_manual_labels_are_neither_duplicated_nor_hidden(trained_run, inputs, stratadet):
    image_directory = (inputs / "monday").rename(inputs / "friday/images")
    (inputs / "friday/a.jpg").rename(image_directory / "b.jpg")
    command = ("predict", trained_run.folder, image_directory, "--save-labels", inputs, "--to", "yolo")
    (image_directory / "a.json").write_text('{"shapes": []}')
    assert "LABELME" in stratadet(*command, status=1)

    (image_directory / "a.json").unlink()
    (image_directory / "a.txt").write_text("0 .5 .5 .1 .1")
    (inputs / "classes.txt").write_text("\n".join(trained_run.model.class_names))
    stratadet(*command)
    assert {file.name for file in inputs.glob("friday/labels/[!.]*")} == {"b.txt", "classes.txt"}
