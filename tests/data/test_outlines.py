"""Reading and writing oriented boxes and masks."""

import base64
import io
import json
import math

import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools import mask as coco_mask

from detection.api.convert import convert
from detection.api.prelabel import PrelabelWriter
from detection.data import read_dataset
from detection.data.checks import check_images
from detection.data.predictions import PredictionFormat, write_coco_results, write_voc_results
from detection.data.predictions.format_detection import read_predictions
from detection.inference.detections import Detections, ImageOrigin
from detection.utils.errors import UserError

SIZE = (100, 50)
# A 20 × 10 box about (40, 25), rotated clockwise by the angle whose cosine is 0.8 and whose sine is 0.6.
ANGLE = math.atan2(0.6, 0.8)
DEGREES = math.degrees(ANGLE)
CORNERS = np.array([[35, 15], [51, 27], [45, 35], [29, 23]])
# An L that covers x from 10 to 30 and y from 10 to 40, without its top right part.
VERTICES = np.array([[10, 10], [20, 10], [20, 30], [30, 30], [30, 40], [10, 40]])
PIXELS = np.zeros(SIZE[::-1], bool)
PIXELS[10:40, 10:20] = PIXELS[30:40, 20:30] = True


def join_values(values):
    return " ".join(map(str, np.ravel(values)))


def encode_png(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).save(stream, "PNG")
    return stream.getvalue()


def encode_rle(pixels):
    rle = coco_mask.encode(np.asfortranarray(pixels, np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def compute_runs(pixels):
    """Return the run lengths of flat `pixels`, starting with background."""
    changes = np.flatnonzero(np.diff(pixels, prepend=False))
    return np.diff([0, *changes, len(pixels)]).tolist()


def encode_brush(pixels):
    """Encode `pixels` as Label Studio's RLE, with 8-bit values and 16-bit lengths."""
    runs = compute_runs(pixels.ravel())
    bits = f"{4 * pixels.size:032b}{7:05b}{'1111' * 4}"
    bits += "".join(f"100{4 * run - 1:016b}{255 * (index % 2):08b}" for index, run in enumerate(runs))
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]


def build_coco(*annotations):
    rows = [{"id": index, "image_id": 1, "category_id": 1} | row for index, row in enumerate(annotations)]
    image = {"id": 1, "file_name": "a.jpg", "width": 100, "height": 50}
    content = {"images": [image], "annotations": rows, "categories": [{"id": 1, "name": "cat"}]}
    return {"instances.json": json.dumps(content)}


def build_cvat(*shapes):
    image = f'<image name="a.jpg" width="100" height="50">{"".join(shapes)}</image>'
    return {"annotations.xml": f"<annotations>{image}</annotations>"}


def build_label_studio(**value):
    result = {"original_width": 100, "original_height": 50, "value": value | {"labels": ["cat"]}}
    return {"export.json": json.dumps([{"data": {"image": "a.jpg"}, "annotations": [{"result": [result]}]}])}


def build_labelme(shape_type, *point_lists, **fields):
    shapes = [{"label": "cat", "shape_type": shape_type, "points": points} | fields for points in point_lists]
    return {"a.json": json.dumps({"shapes": shapes})}


def build_voc(*objects):
    return {
        "a.xml": f"<annotation>{''.join(f'<object><name>cat</name>{item}</object>' for item in objects)}</annotation>"
    }


VOC_BOX = "<bndbox><xmin>11</xmin><ymin>11</ymin><xmax>30</xmax><ymax>40</ymax></bndbox>"
CVAT_BOX = '<box label="cat" xtl="30" ytl="20" xbr="50" ybr="30"{}/>'
CVAT_MASK = '<mask label="cat" left="10" top="10" width="20" height="30" rle="{}"/>'
CVAT_POLYGON = f'<polygon label="cat" points="{";".join(f"{x},{y}" for x, y in VERTICES)}"/>'
VIA_POLYGON = {"name": "polygon", "all_points_x": VERTICES[:, 0].tolist(), "all_points_y": VERTICES[:, 1].tolist()}
OBB_FILES = {
    "yolo": {"a.txt": f"0 {join_values(CORNERS / SIZE)}"},
    "dota": {"a.txt": f"gsd:0.1\n{join_values(CORNERS)} cat 0"},
    "dota crossed": {"a.txt": f"{join_values(CORNERS[[0, 2, 1, 3]])} cat 0"},
    "rolabelimg": build_voc(f"<robndbox><cx>40</cx><cy>25</cy><w>20</w><h>10</h><angle>{ANGLE}</angle></robndbox>"),
    "coco": build_coco({"segmentation": [CORNERS.ravel().tolist()]}),
    "coco fitted": build_coco({"segmentation": [[35, 15, 51, 27, 45, 35, 40, 25, 29, 23]]}),
    "coco from cvat": build_coco({"bbox": [30, 20, 20, 10], "attributes": {"rotation": DEGREES}}),
    "cvat": build_cvat(CVAT_BOX.format(f' rotation="{DEGREES}"')),
    "label studio": build_label_studio(x=35, y=30, width=20, height=20, rotation=DEGREES),
    "labelme": build_labelme("oriented_rectangle", CORNERS.tolist()),
    "csv": {"boxes.csv": f"image,class,x_center,y_center,width,height,angle_radians\na.jpg,cat,40,25,20,10,{ANGLE}"},
}
MASK_FILES = {
    "yolo": {"a.txt": f"0 {join_values(VERTICES / SIZE)}"},
    "coco polygon": build_coco({"bbox": [10, 10, 20, 30], "segmentation": [VERTICES.ravel().tolist()]}),
    "coco rle": build_coco({"segmentation": encode_rle(PIXELS)}),
    "coco runs": build_coco({"segmentation": {"size": [50, 100], "counts": compute_runs(PIXELS.T.ravel())}}),
    "voc png": build_voc(VOC_BOX) | {"SegmentationObject/a.png": encode_png(PIXELS + 255 * np.eye(50, 100, 60))},
    "voc polygon": build_voc(
        f"{VOC_BOX}<polygon>{''.join(f'<pt><x>{x}</x><y>{y}</y></pt>' for x, y in VERTICES)}</polygon>"
    ),
    "cvat polygon": build_cvat(CVAT_POLYGON),
    "cvat mask": build_cvat(CVAT_MASK.format(", ".join(map(str, compute_runs(PIXELS[10:40, 10:30].ravel()))))),
    "label studio polygon": build_label_studio(points=(VERTICES * (1, 2)).tolist()),
    "label studio brush": build_label_studio(rle=encode_brush(PIXELS)),
    "labelme group": build_labelme(
        "polygon", [[10, 10], [20, 10], [20, 40], [10, 40]], [[20, 30], [30, 30], [30, 40], [20, 40]], group_id=1
    ),
    "labelme mask": build_labelme(
        "mask", [[10, 10], [29, 39]], mask=base64.b64encode(encode_png(PIXELS[10:40, 10:30])).decode()
    ),
    "via": {"via.json": json.dumps({"a": {"filename": "a.jpg", "regions": [{"shape_attributes": VIA_POLYGON}]}})},
}


@pytest.fixture
def read_files(write_dataset):
    """Return a function that reads annotation files for one image of SIZE."""
    return lambda files, task: read_dataset(write_dataset(files | {"a.jpg": SIZE}), task=task)


def assert_same_corners(actual, expected):
    distances = np.linalg.norm(actual[..., None, :] - expected[..., None, :, :], axis=-1)
    np.testing.assert_allclose([distances.min(-1), distances.min(-2)], 0, atol=1e-3)


@pytest.mark.parametrize("name", OBB_FILES)
def test_oriented_box_is_read(read_files, name):
    boxes = read_files(OBB_FILES[name], "obb").boxes
    assert_same_corners(boxes.polygons, CORNERS[None])
    np.testing.assert_allclose([*boxes.xyxy[0], *boxes.area], [29, 15, 51, 35, 200], atol=1e-3)


@pytest.mark.parametrize("name", MASK_FILES)
def test_mask_is_read(read_files, name):
    boxes = read_files(MASK_FILES[name], "mask").boxes
    assert np.array_equal(boxes.masks[0].to_array(SIZE), PIXELS)
    np.testing.assert_allclose(boxes.area, [400])


def test_rotated_ellipse_keeps_its_angle_and_area(read_files):
    files = build_cvat(f'<ellipse label="cat" cx="40" cy="25" rx="10" ry="5" rotation="{DEGREES}"/>')
    assert read_files(files, "mask").boxes.area[0] == pytest.approx(50 * math.pi, rel=0.01)
    assert_same_corners(read_files(files, "obb").boxes.polygons[0].round(1), CORNERS)


def test_unrotated_box_among_rotated_ones_has_the_angle_zero(read_files):
    dataset = read_files(build_cvat(CVAT_BOX.format(""), CVAT_BOX.format(' rotation="30"')), "obb")
    assert dataset.boxes.polygons[0].tolist() == [[30, 20], [50, 20], [50, 30], [30, 30]]
    assert [(note.action, note.total) for note in dataset.notes] == [("read with the angle 0", 1)]


@pytest.mark.parametrize("task", ["obb", "mask"])
def test_shapes_with_equal_bounds_are_not_duplicates(read_files, task):
    row = f"0 {join_values(CORNERS / SIZE)}\n"
    mirrored_row = f"0 {join_values(abs(CORNERS - (80, 0)) / SIZE)}\n"
    assert len(read_files({"a.txt": row + mirrored_row + row}, task).boxes) == 2


def test_ignore_region_gets_the_mask_of_its_box(read_files):
    files = build_coco({"segmentation": encode_rle(PIXELS)}, {"bbox": [50, 0, 10, 20], "iscrowd": 1})
    assert read_files(files, "mask").boxes.masks[1].to_array(SIZE).sum() == 200


@pytest.mark.parametrize(
    ("files", "task", "message"),
    [
        ({"a.txt": "0 .5 .5 .2 .2"}, "obb", r"a\.txt, like every YOLO file.* has no rotated box"),
        ({"a.txt": "0 .5 .5 .2 .2\n0 0 0 1 0 1 1 0 1"}, "obb", r"a\.txt: an object .* has no rotated box"),
        (build_voc(VOC_BOX), "obb", r"a\.xml, like every VOC file"),
        (OBB_FILES["dota"], "mask", r"a\.txt, like every DOTA file.* has no polygon or mask"),
        (build_cvat(CVAT_POLYGON, CVAT_BOX.format("")), "mask", r"annotations\.xml: an object of a\.jpg"),
        (build_coco({"bbox": [1, 1, 9, 9], "segmentation": []}), "mask", r"json: annotations\[0\] has no polygon"),
        (build_coco({"segmentation": [[1, 1, 9, 1, 9]]}), "mask", r"annotations\[0\].* 5 coordinates"),
        (build_coco({"segmentation": [[1, 1, 9, 1, 9, 1e12]]}), "mask", r"magnitude 1e\+12"),
        (build_coco({"segmentation": {"size": [50, 100], "counts": [3, 4]}}), "mask", "do not cover"),
        (build_coco({"segmentation": encode_rle(PIXELS.T)}), "mask", r"RLE of size \[100, 50\]"),
        (build_cvat(CVAT_MASK.format("1, 2")), "mask", r"annotations\.xml, image a\.jpg: .* has 3 pixels"),
        (build_labelme("Mask", [[1, 1], [9, 9]]), "mask", r"a\.json.* has no polygon or mask"),
        (build_labelme("mask", [[1, 1], [9, 9]], mask="AAAA"), "mask", r"a\.json.* not a base64 PNG"),
        (build_voc(VOC_BOX) | {"SegmentationObject/a.png": SIZE}, "mask", r"a\.png .* stores colors"),
        (build_voc(VOC_BOX) | {"SegmentationObject/a.png": encode_png(PIXELS * 2)}, "mask", "does not match its XML"),
    ],
)
def test_missing_or_invalid_geometry_is_rejected(read_files, files, task, message):
    with pytest.raises(UserError, match=message):
        read_files(files, task)


@pytest.mark.parametrize(
    "files", [build_cvat(CVAT_MASK.format("?")), build_coco({"bbox": [10, 10, 20, 30], "segmentation": "?"})]
)
def test_box_task_decodes_no_outline(read_files, files):
    boxes = read_files(files, "box").boxes
    assert (boxes.task, boxes.xyxy.tolist()) == ("box", [[10, 10, 30, 40]])


def test_voc_masks_use_the_segmentation_lists(write_dataset):
    files = {f"Annotations/{stem}.xml": build_voc(VOC_BOX)["a.xml"] for stem in "ab"}
    files |= {"ImageSets/Main/train.txt": "a", "ImageSets/Segmentation/train.txt": "b"}
    root = write_dataset(files | {"SegmentationObject/b.png": encode_png(PIXELS)})
    assert [read_dataset(root, task=task).image_ids.tolist() for task in ("box", "mask")] == [["a"], ["b"]]


def sample_annotations(rng, task):
    """Return one random object in each of some 25 × 25 cells: a rotated box, a polygon, or an RLE with holes."""
    annotations = []
    for cell in rng.permutation(8)[: rng.integers(2, 9)]:
        top, left = 25 * np.array(divmod(cell, 4))
        if task == "obb":
            width, height = rng.uniform(1, 8, 2)
            offsets = np.array([-1, 1, 1, -1]) * width + np.array([-1j, -1j, 1j, 1j]) * height
            offsets *= np.exp(2j * np.pi * rng.choice([0, 0.25, rng.random(), rng.random()]))
        else:
            offsets = rng.uniform(4, 12, 7) * np.exp(2j * np.pi * (np.arange(7) + rng.random()) / 7)
        # pycocotools rounds vertices to a fifth of a pixel. A mask's are placed away from the ties of that rounding.
        points = np.column_stack([left + 12.5 + offsets.real, top + 12.5 + offsets.imag])
        segmentation = [(points if task == "obb" else (5 * points).round() / 5).ravel().tolist()]
        if task == "mask" and rng.random() < 0.5:
            pixels = np.zeros(SIZE[::-1], bool)
            pixels[top : top + 25, left : left + 25] = np.kron(rng.random((5, 5)) < 0.6, np.ones((5, 5)))
            segmentation = encode_rle(pixels)
        annotations.append({"segmentation": segmentation})
    return annotations


def assert_same_geometry(actual, expected):
    assert (actual.task, len(actual)) == (expected.task, len(expected))
    if expected.task == "obb":
        assert_same_corners(actual.polygons, expected.polygons)
        return
    for actual_mask, expected_mask in zip(actual.masks, expected.masks, strict=True):
        assert np.array_equal(actual_mask.to_array(SIZE), expected_mask.to_array(SIZE))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("task", ["obb", "mask"])
def test_geometry_survives_every_writer(read_files, tmp_path, task, seed):
    dataset = read_files(build_coco(*sample_annotations(np.random.default_rng(seed), task)), task)
    for output_format in ("coco", "voc", "yolo"):
        assert convert(dataset.root, tmp_path / output_format, to=output_format, task=task) == []
        assert_same_geometry(read_dataset(tmp_path / output_format, task=task).boxes, dataset.boxes)

    write_coco_results(tmp_path / "results.json", dataset, dataset.boxes)
    paths = [tmp_path / "results.json"]
    if task == "obb":
        write_voc_results(tmp_path / "results", "val", dataset, dataset.boxes)
        paths.append(tmp_path / "results")
    for path in paths:
        assert_same_geometry(read_predictions(path, dataset, np.arange(1)).boxes, dataset.boxes)


@pytest.mark.parametrize("label_format", ["coco", "voc", "yolo"])
@pytest.mark.parametrize("task", ["obb", "mask"])
def test_saved_labels_have_the_predicted_geometry(read_files, tmp_path, task, label_format):
    dataset = read_files(OBB_FILES["coco"] if task == "obb" else MASK_FILES["coco rle"], task)
    writer = PrelabelWriter(tmp_path / "labels", label_format, dataset.class_names, 0.5)
    detections = Detections(dataset.boxes, dataset.class_names, ImageOrigin(SIZE))
    writer.detections_by_file[dataset.get_image_path(0)] = detections
    writer.write()
    assert_same_geometry(read_dataset(tmp_path / "labels", task=task).boxes, dataset.boxes)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_converted_geometry_follows_the_exif_orientation(write_dataset, tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    root = write_dataset(build_coco({"segmentation": encode_rle(PIXELS)}))
    Image.fromarray(PIXELS.astype(np.uint8) * 255).save(root / "a.jpg", exif=exif, quality=100)
    with Image.open(root / "a.jpg") as image:
        expected_pixels = np.asarray(ImageOps.exif_transpose(image)) > 127
    results = {}
    for task in ("obb", "mask"):
        convert(root, tmp_path / task, to="coco", task=task, exif="ignore")
        results[task] = read_dataset(tmp_path / task, task=task).boxes
    assert np.array_equal(results["mask"].masks[0].to_array(expected_pixels.shape[::-1]), expected_pixels)
    np.testing.assert_allclose(results["obb"].xyxy, results["mask"].xyxy, atol=1e-3)


@pytest.mark.parametrize(
    ("polygons", "task", "output_format", "message", "areas"),
    [
        ([[0, 0, 20, 0, 20, 20, 0, 20], [0, 0, 9, 0, 9, 9, 0, 9]], "mask", "voc", "smaller mask in 1 image", [319, 81]),
        ([[0, 0, 20, 0, 15, 10, 5, 10]], "obb", "voc", "Enlarged 1 quadrilateral", [200]),
        ([[-20, 0, 20, 0, 20, 20]], "mask", "yolo", "Clipped 1 object", [300]),
    ],
)
def test_convert_reports_geometry_that_a_format_cannot_store(
    read_files, tmp_path, polygons, task, output_format, message, areas
):
    root = read_files(build_coco(*({"segmentation": [polygon]} for polygon in polygons)), task).root
    (loss_message,) = convert(root, tmp_path / "output", to=output_format, task=task)
    assert message in loss_message
    np.testing.assert_allclose(read_dataset(tmp_path / "output", task=task).boxes.area, areas, rtol=0.01)


def build_results(**fields):
    return {"results.json": json.dumps([{"image_id": 1, "category_id": 1, "score": 0.5} | fields])}


@pytest.mark.parametrize(
    ("files", "task", "options"),
    [
        (build_results(segmentation=encode_rle(PIXELS)), "mask", {}),
        (build_results(segmentation=encode_rle(np.kron(PIXELS, np.ones((2, 2))))), "mask", {"resized": "scale:2"}),
        (
            build_results(segmentation=[np.add(VERTICES, (0, 25)).ravel().tolist()]),
            "mask",
            {"resized": "letterbox:100x100"},
        ),
        ({"labels/a.txt": f"0 {join_values(VERTICES / SIZE)} 0.5"}, "mask", {}),
        ({"labels/a.txt": f"0 {join_values(CORNERS / SIZE)} 0.5"}, "obb", {}),
        ({"dota/Task1_cat.txt": f"a 0.5 {join_values(CORNERS)}"}, "obb", {}),
        (build_results(poly=CORNERS.ravel().tolist()), "obb", {}),
    ],
)
def test_predicted_geometry_is_read(read_files, write_dataset, files, task, options):
    dataset = read_files(OBB_FILES["coco"] if task == "obb" else MASK_FILES["coco rle"], task)
    (path,) = write_dataset(files, "predictions").iterdir()
    boxes = read_predictions(path, dataset, np.arange(1), PredictionFormat(**options)).boxes
    assert_same_geometry(boxes, dataset.boxes)
    np.testing.assert_allclose([*boxes.xyxy[0], *boxes.scores], [*dataset.boxes.xyxy[0], 0.5])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (build_results(bbox=[10, 10, 20, 30]), r"results\.json: entry 0 has no polygon or mask"),
        (build_results(bbox=[10, 10, 20, 30], segmentation=[]), r"results\.json has no polygon or mask"),
        (build_results(segmentation=encode_rle(PIXELS[:45])), r"entry 0: the RLE has the size \[45, 100\]"),
        ({"labels/a.txt": "0 .2 .5 .2 .6 0.5"}, r"a\.txt: line 1 has no polygon or mask"),
    ],
)
def test_predictions_without_valid_masks_are_rejected(read_files, write_dataset, files, message):
    (path,) = write_dataset(files, "predictions").iterdir()
    with pytest.raises(UserError, match=message):
        read_predictions(path, read_files(MASK_FILES["coco rle"], "mask"), np.arange(1))


@pytest.mark.parametrize(("task", "issue_count"), [("box", 1), ("obb", 0)])
def test_an_oriented_box_may_cross_the_image_edge(write_dataset, task, issue_count):
    files = {"a.txt": "0 -.1 .5 .1 .1 .3 .5 .1 .9", "classes.txt": "dog", "a.png": encode_png(np.zeros(SIZE[::-1]))}
    dataset = check_images(read_dataset(write_dataset(files), task=task))
    assert len(dataset.boxes) == 1
    assert [issue.kind for issue in dataset.issues].count("box past the edge of its image") == issue_count


def test_check_draws_the_mask(write_dataset, tmp_path, stratadet):
    root = write_dataset(MASK_FILES["yolo"] | {"a.png": encode_png(np.zeros(SIZE[::-1]))})
    stratadet("check", root, "--task", "mask", "--sheet", tmp_path / "sheet.png", status=1)  # too few images to split
    with Image.open(tmp_path / "sheet.png") as sheet:
        cell = np.asarray(sheet)[20:220, 3:403]  # the image at four times its size, below its caption
    assert np.array_equal(cell[2::4, 2::4].any(2)[11:], PIXELS[11:])
