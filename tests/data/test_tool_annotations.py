"""A key or an annotation that could change a box or its class is used or reported, and never becomes background."""

import csv
import io
import json

import numpy as np
import pytest

from detection.data import read_dataset
from detection.data.issue_actions import SKIPPED_ACTION
from detection.utils.errors import UserError

SIZE = (200, 100)
IMAGES = {"a.jpg": SIZE, "b.jpg": SIZE}


def get_boxes(dataset):
    """Return {image stem: [(class name, x1, y1, x2, y2)]}."""
    boxes = dataset.boxes
    rows = [(dataset.class_names[label], *xyxy) for label, xyxy in zip(boxes.labels, boxes.xyxy.round(6), strict=True)]
    return {
        dataset.get_image_path(image_index).stem: rows[boxes.get_image_slice(image_index)]
        for image_index in range(len(dataset))
    }


def get_notes(dataset):
    return {note.kind: note.total for note in dataset.notes}


def get_excluded_images(dataset):
    return [issue.file for issue in dataset.issues if issue.action == SKIPPED_ACTION]


def read_metadata(write_dataset, **row):
    return read_dataset(
        write_dataset({"a.jpg": SIZE, "metadata.jsonl": "\n" + json.dumps({"file_name": "a.jpg"} | row)})
    )


@pytest.mark.parametrize(
    "row",
    [
        {"objects": {"bbox": [[10, 20, 30, 40]], "class_name": ["cat"], "area": [1200]}},
        {"objects": {"bbox": [[10, 20, 30, 40]], "label": ["cat"], "area": [700], "angle": [0]}},
        {"objects": {"bbox": [[10, 20, 40, 60]], "category": ["cat"], "area": [1200]}},
        {"objects": [{"bbox": [10, 20, 40, 60], "category": "cat"}], "bbox_format": "xyxy"},
        {"objects": [{"bbox": [25, 40, 30, 40], "category": "cat", "bbox_format": "cxcywh"}]},
        {"bbox": [[10, 20, 30, 40]], "category": ["cat"], "file_name": None, "image_file_name": "a.jpg"},
    ],
)
def test_huggingface_keys_and_box_formats(write_dataset, row):
    assert get_boxes(read_metadata(write_dataset, **row)) == {"a": [("cat", 10, 20, 40, 60)]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"objects": {"bbox": [[1, 2, 3, 4]], "species": ["cat"]}}, "line 2: .*'species'"),
        ({"objects": {"bbox": [[1, 2, 3, 4]]}, "species": "cat"}, "line 2: .*'species'"),
        ({"objects": {"bbox": [[1, 2, 3, 4]], "category": [0], "angle": [30]}}, "line 2: .*'angle'"),
        ({"objects": {"bbox": [[1, 2, 3, 4]], "category": [None]}}, "line 2: 'category'"),
        ({"objects": {"bbox": [], "category": ["cat"], "bboxes": [[1, 2, 3, 4]]}}, "line 2: .*'bbox'"),
        ({"objects": {"bbox": [[1, 2, 3, 4]], "category": ["\ud800"]}}, "line 2: .*U\\+D800"),
        ({"objects": [[2, 3]]}, "line 2: 'objects'"),
        ({"objects": {"bbox": [[150, 50, 190, 90]], "category": [0]}}, '"bbox_format": "xyxy"'),
    ],
)
def test_huggingface_errors_name_the_cause(write_dataset, row, message):
    with pytest.raises(UserError, match=message):
        read_metadata(write_dataset, **row)


def test_huggingface_reports_unread_keys_and_polygons(write_dataset):
    objects = {"bbox": [[1, 2, 3, 4]], "category": ["cat"], "breed": ["manx"], "segmentation": [[[1, 2, 4, 2, 4, 6]]]}
    assert get_notes(read_metadata(write_dataset, objects=objects)) == {"key 'breed'": 1, "polygon": 1}


def build_cvat_video(frames, style):
    """Return the XML of a task of `frames`, in which each frame's box starts at x = its number."""
    meta = (
        f"<meta><task><mode>interpolation</mode><start_frame>{frames.start}</start_frame>"
        f"<stop_frame>{frames[-1]}</stop_frame><frame_filter>step={frames.step}</frame_filter></task></meta>"
    )
    boxes = {frame: f'<box label="a" frame="{frame}" xtl="{frame}" ytl="0" xbr="50" ybr="9"/>' for frame in frames}
    if style == "tracks":
        body = f'<track label="a">{"".join(boxes.values())}</track>'
    else:
        body = "".join(f'<image name="frame_{frame:06d}">{box}</image>' for frame, box in boxes.items())
    return f"<annotations>{meta}{body}</annotations>"


@pytest.mark.parametrize("style", ["tracks", "images"])
@pytest.mark.parametrize(
    ("frames", "file_numbers", "offset", "stem_format"),
    [
        (range(0, 9, 4), range(9), 0, "frame_{:06d}"),
        (range(0, 9, 4), range(1, 10), 1, "{}"),
        (range(0, 9, 4), range(0, 9, 4), 0, "{:04d}"),
        (range(3), range(1, 4), 1, "frame_{:06d}"),
        (range(1, 4), range(1, 4), 0, "frame_{:06d}"),
        (range(3, 6), range(1, 10), 1, "clip-{:03d}"),
        (range(3, 6), range(3, 6), 0, "frame_{:06d}"),
    ],
)
def test_cvat_frames_are_paired_with_their_files(write_dataset, style, frames, file_numbers, offset, stem_format):
    images = {f"images/{stem_format.format(number)}.png": (60, 10) for number in file_numbers}
    dataset = read_dataset(write_dataset(images | {"annotations.xml": build_cvat_video(frames, style)}))
    assert get_boxes(dataset) == {stem_format.format(frame + offset): [("a", frame, 0, 50, 9)] for frame in frames}
    assert len(get_excluded_images(dataset)) == len(file_numbers) - len(frames)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({f"{number}.png": (60, 10) for number in range(3)}, "the offset between them is unknown"),
        ({f"{number}.png": (60, 10) for number in range(1, 6)}, "the offset between them is unknown"),
        ({"clip.MP4": b"video"}, r'ffmpeg -i ".*clip\.MP4".* -start_number 0 .*frame_%06d'),
    ],
)
def test_cvat_frames_that_cannot_be_paired_are_rejected(write_dataset, files, message):
    with pytest.raises(UserError, match=message):
        read_dataset(write_dataset(files | {"annotations.xml": build_cvat_video(range(0, 9, 4), "tracks")}))


def test_image_with_only_points_or_an_unknown_shape_is_not_background(write_dataset):
    box = '<box label="cat" xtl="1" ytl="2" xbr="3" ybr="4"/>'
    points = '<points label="cat" points="1,2"/>'
    contents = {"a": box + points, "b": points, "c": box + '<spline label="cat"/>', "d": '<tag label="empty"/>'}
    xml = "".join(f'<image name="{stem}.jpg">{content}</image>' for stem, content in contents.items())
    files = {f"{stem}.jpg": SIZE for stem in contents} | {"annotations.xml": f"<annotations>{xml}</annotations>"}
    dataset = read_dataset(write_dataset(files))
    assert get_boxes(dataset) == {"a": [("cat", 1, 2, 3, 4)], "d": []}
    assert sorted(get_excluded_images(dataset)) == ["b.jpg", "c.jpg"]


def build_result(value, **fields):
    return {"original_width": SIZE[0], "original_height": SIZE[1], "value": value} | fields


def build_rectangle(name, x):
    return {"x": x, "y": 10, "width": 10, "height": 20, "rectanglelabels": [name]}


def read_tasks(write_dataset, *tasks):
    rows = [{"data": data, "annotations": [{"result": results}]} for data, results in tasks]
    return read_dataset(write_dataset(IMAGES | {"export.json": json.dumps(rows)}))


@pytest.mark.parametrize(
    ("data", "targets"),
    [
        ({"left": "a.jpg", "right": "b.jpg"}, [{"to_name": "left"}, {"to_name": "right"}]),
        ({"pages": ["a.jpg", "b.jpg"]}, [{"to_name": "pdf", "item_index": index} for index in (0, 1)]),
    ],
)
def test_label_studio_regions_are_assigned_to_their_own_image(write_dataset, data, targets):
    cat = build_result(build_rectangle("cat", 5), **targets[0])
    dog = build_result(build_rectangle("dog", 50), **targets[1])
    expected = {"a": [("cat", 10, 10, 30, 30)], "b": [("dog", 100, 10, 120, 30)]}
    assert get_boxes(read_tasks(write_dataset, (data, [cat, dog]))) == expected


def test_label_studio_tag_that_matches_no_image_is_rejected(write_dataset):
    with pytest.raises(UserError, match=r"task 1 has images under 'image', 'other'.*'view'"):
        read_tasks(write_dataset, ({"image": "a.jpg", "other": "b.jpg"}, [build_result({"x": 1}, to_name="view")]))


def test_label_studio_negative_sizes_and_per_region_choices(write_dataset):
    shape = {"x": 30, "y": 50, "width": -10, "height": -20}
    results = [build_result(shape, id="r"), build_result(shape | {"choices": ["cat"]}, id="r")]
    assert get_boxes(read_tasks(write_dataset, ({"image": "a.jpg"}, results))) == {"a": [("cat", 40, 30, 60, 50)]}


def test_json_min_merges_the_shape_and_the_label_of_a_region(write_dataset):
    shapes = [{"x": x, "y": 10, "width": 10, "height": 20} for x in (5, 50)]
    labels = [shapes[1] | {"labels": ["dog"]}, shapes[0] | {"labels": ["cat"]}]
    row = {"annotation_id": 1, "ocr": "a.jpg", "bbox": shapes, "label": labels, "transcription": ["x", "y"]}
    dataset = read_dataset(write_dataset({"a.jpg": SIZE, "export.json": json.dumps([row])}))
    assert get_boxes(dataset) == {"a": [("cat", 10, 10, 30, 30), ("dog", 100, 10, 120, 30)]}


def encode_brush(mask):
    """Encode each image row's RGBA values as one run: repeated where the row is empty, and literal otherwise."""
    rows = np.repeat(mask * 255, 4, axis=1)
    bits = f"{rows.size:032b}{7:05b}" + "".join(f"{size - 1:04b}" for size in (3, 4, 8, 16))
    for row in rows:
        values = row if row.any() else [0]
        bits += f"{int(not row.any())}11{len(row) - 1:016b}" + "".join(f"{value:08b}" for value in values)
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]


@pytest.mark.parametrize("unreadable", [{"rle": [0, 1], "brushlabels": ["cat"]}, {"vertices": [{"x": 1, "y": 2}]}])
def test_label_studio_brush_gives_a_box_or_excludes_its_image(write_dataset, unreadable):
    mask = np.zeros(SIZE[::-1], int)
    mask[[20, 24], [150, 30]] = 1
    dataset = read_tasks(
        write_dataset,
        ({"image": "a.jpg"}, [build_result({"rle": encode_brush(mask), "brushlabels": ["cat"]})]),
        ({"image": "b.jpg"}, [build_result(build_rectangle("cat", 5)), build_result(unreadable)]),
    )
    assert get_boxes(dataset) == {"a": [("cat", 30, 20, 151, 25)]}
    assert get_notes(dataset) == {"mask": 1}
    assert get_excluded_images(dataset) == ["b.jpg"]


def read_coco(write_dataset, annotations, image_ids=(1, 2), class_name="cat"):
    content = {
        "images": [{"id": image_id, "file_name": name} for image_id, name in zip(image_ids, IMAGES, strict=True)],
        "annotations": [{"image_id": 1, "category_id": 7, "bbox": [10, 20, 30, 40]} | row for row in annotations],
        "categories": [{"id": 7, "name": class_name}],
    }
    return read_dataset(
        write_dataset(IMAGES | {"annotations.json": json.dumps(content).replace('"categories"', '\n"categories"')})
    )


@pytest.mark.parametrize(("image_ids", "box_counts"), [((1, "2"), [1, 0]), ((2, 1), [0, 1]), ((1, "1"), [0, 1])])
def test_coco_text_and_integer_ids_are_one_unless_both_are_listed(write_dataset, image_ids, box_counts):
    dataset = read_coco(write_dataset, [{"image_id": "1", "category_id": "7"}], image_ids)
    assert dataset.boxes.counts_per_image.tolist() == box_counts


def test_coco_reports_shapes_and_excludes_an_image_with_a_mask_but_no_box(write_dataset):
    annotations = [
        {"segmentation": [[10, 20, 40, 20, 40, 60]]},
        {"bbox": [1, 1, 5, 5], "segmentation": [[]], "keypoints": [0, 0, 0]},
        {"bbox": [2, 2, 5, 5], "keypoints": [3, 3, 2]},
        {"bbox": [50, 50, 9, 5], "attributes": {"rotation": 30}},
        {"image_id": 2, "bbox": None, "segmentation": {"size": [100, 200], "counts": [5, 5, 19990]}},
    ]
    dataset = read_coco(write_dataset, annotations)
    assert get_notes(dataset) == {"polygon": 1, "keypoint set": 1, "rotated box": 1, "mask": 1}
    assert dataset.files.tolist() == ["a.jpg"]
    assert get_excluded_images(dataset) == ["b.jpg"]


@pytest.mark.parametrize(
    ("annotation", "class_name", "message"),
    [
        ({"area": 400}, "cat", "box format is xyxy"),
        ({"bbox_mode": 0}, "cat", r"annotations\[0\] has the bbox_mode 0"),
        ({"angle": 45}, "cat", r"annotations\[0\] has the angle 45"),
        ({}, "\U0001f408 \ud83d", r"line 2: \\ud83d is a lone surrogate"),
    ],
)
def test_coco_errors_name_the_cause(write_dataset, annotation, class_name, message):
    with pytest.raises(UserError, match=message):
        read_coco(write_dataset, [annotation], class_name=class_name)


def build_via_files(regions, style):
    """Return a VIA export in which a.jpg has `regions`, as (shape, attributes), and b.jpg has none."""
    if style == "csv":
        text = io.StringIO()
        rows = [("a.jpg", *region) for region in regions] + [("b.jpg", {}, {})]
        writer = csv.writer(text)
        writer.writerow(["#filename", "file_size", "region_shape_attributes", "region_attributes"])
        writer.writerows([name, 1, json.dumps(shape), json.dumps(attributes)] for name, shape, attributes in rows)
        return IMAGES | {"via.csv": text.getvalue()}
    items = [{"shape_attributes": shape, "region_attributes": attributes} for shape, attributes in regions]
    content = {"a.jpg1": {"filename": "a.jpg", "regions": items}, "b.jpg1": {"filename": "b.jpg", "regions": []}}
    if style == "project":
        content = {"_via_settings": {}, "_via_img_metadata": content}
    return IMAGES | {"via.json": json.dumps(content)}


@pytest.mark.parametrize("style", ["csv", "json", "project"])
def test_via_shapes_and_class_attribute(write_dataset, style):
    regions = [
        ({"name": "rect", "x": 1, "y": 2, "width": 30, "height": 40}, {"animal": "cat"}),
        ({"name": "polygon", "all_points_x": [5, 9, 2], "all_points_y": [1, 4, 8]}, {"animal": {"dog": True}}),
        ({"name": "ellipse", "cx": 50, "cy": 50, "rx": 20, "ry": 10, "theta": np.pi / 2}, {"animal": "cat"}),
    ]
    dataset = read_dataset(write_dataset(build_via_files(regions, style)))
    assert get_boxes(dataset) == {"a": [("cat", 1, 2, 31, 42), ("dog", 2, 1, 9, 8), ("cat", 40, 30, 60, 70)], "b": []}
    assert get_notes(dataset) == {"polygon": 1, "ellipse": 1}

    regions[0][1]["color"] = "black"
    with pytest.raises(UserError, match="'animal', 'color'"):
        read_dataset(write_dataset(build_via_files(regions, style)))


def test_via_region_without_a_shape_is_not_background(write_dataset):
    with pytest.raises(UserError, match=r"line 2: .* no shape"):
        read_dataset(write_dataset(build_via_files([({}, {"class": "cat"})], "csv")))


@pytest.mark.parametrize("style", ["list", "scalabel", "file per image"])
def test_bdd100k_layouts(write_dataset, style):
    labels = [
        {"category": "car", "box2d": {"x1": 1, "y1": 2, "x2": 30.5, "y2": 40}},
        {"category": "bus", "box2d": {"x1": 50, "y1": 2, "x2": 90, "y2": 40}, "attributes": {"crowd": True}},
        {"category": "lane/road curb", "poly2d": [[1, 2, "L"], [3, 4, "L"]]},
    ]
    frames = [{"name": "a.jpg", "labels": labels}]
    files = {
        "list": {"labels/det_val.json": frames},
        "scalabel": {"labels/val.json": {"frames": frames, "config": {"categories": ["car", "bus"]}}},
        "file per image": {"labels/100k/val/a.json": {"name": "a", "frames": [{"objects": labels}]}},
    }[style]
    images = {"images/100k/val/a.jpg": SIZE, "images/100k/train/b.jpg": SIZE}
    dataset = read_dataset(write_dataset(images | {name: json.dumps(content) for name, content in files.items()}))
    assert get_boxes(dataset) == {"a": [("car", 1, 2, 30.5, 40), ("bus", 50, 2, 90, 40)]}
    assert dataset.boxes.crowd.tolist() == [False, True]
    assert list(dataset.partitions) == ["val"]
