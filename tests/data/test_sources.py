"""Each known layout round-trips despite unrelated files, and a sources.yaml describes any other layout."""

import json

import numpy as np
import pytest
import yaml

from detection.data import read_dataset
from detection.utils.errors import UserError

CLASS_NAMES = ["Äpfel", "dog", "猫"]
# The format, and the path templates of an image, its annotations and a partition list. {p}: partition, {s}: stem.
LAYOUTS = {
    "VOC devkit": ("voc", "JPEGImages/{p}{s}.jpg", "Annotations/{p}{s}.xml", "ImageSets/Main/{p}.txt"),
    "VOC beside the images": ("voc", "{p}/{s}.jpg", "{p}/{s}.xml", None),
    "VOC in parallel directories": ("voc", "images/{p}/{s}.png", "annotations/{p}/{s}.xml", None),
    "VOC in directories of any name": ("voc", "{p}/photos/{s}.jpg", "{p}/boxes/{s}.xml", None),
    "COCO": ("coco", "{p}2017/{s}.jpg", "annotations/instances_{p}2017.json", None),
    "COCO of CVAT": ("coco", "images/{p}/{s}.jpg", "annotations/instances_{p}.json", None),
    "COCO of Roboflow": ("coco", "{p}/{s}.jpg", "{p}/_annotations.coco.json", None),
    "COCO with one directory": ("coco", "images/{p}{s}.jpg", "{p}.json", None),
    "Ultralytics": ("yolo", "images/{p}/{s}.jpg", "labels/{p}/{s}.txt", None),
    "YOLO of Roboflow": ("yolo", "{p}/images/{s}.jpg", "{p}/labels/{s}.txt", None),
    "Darknet": ("yolo", "obj_{p}_data/{s}.jpg", "obj_{p}_data/{s}.txt", "{p}.txt"),
    "YOLO with lists": ("yolo", "images/{p}{s}.png", "labels/{p}{s}.txt", "{p}.txt"),
}
UNRELATED_FILES = {
    "README.txt": "Version 2, with 3 classes",
    "cover.jpg": (9, 9),
    "runs/train/batch.jpg": (9, 9),
    "tools/package.json": '{"name": "viewer"}',
    "tools/found.json": '{"categories": [], "annotations": [{"image_id": 1, "bbox": [1, 1, 2, 2], "score": 1}]}',
    "tools/window.xml": "<window>&nbsp;</window>",
    "tools/hyp.yaml": "lr: 0.1",
    "notes/counts.csv": "class,count\ndog,3",
    "notes/iris.data": b"\xff\x00",
    "backup.zip": b"PK",
}


def make_voc_xml(objects):
    elements = (
        f"<object><name>{CLASS_NAMES[label]}</name><bndbox><xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
        for label, (x0, y0, x1, y1) in objects
    )
    return f"<annotation>{''.join(elements)}</annotation>"


def make_yolo_text(objects, size):
    lines = []
    for label, (x0, y0, x1, y1) in objects:
        normalized_box = np.divide([(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0], size * 2)
        lines.append(" ".join(map(str, [label, *normalized_box])))
    return "\n".join(lines)


def add_coco_image(coco_json, image_file, objects):
    """Return `coco_json`, or a new file if it is None, with one more image."""
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASS_NAMES)]
    content = json.loads(coco_json) if coco_json else {"images": [], "annotations": [], "categories": categories}
    content["images"].append({"id": image_file, "file_name": image_file.split("/")[-1]})
    content["annotations"] += [
        {"image_id": image_file, "category_id": label, "bbox": [x0, y0, x1 - x0, y1 - y0]}
        for label, (x0, y0, x1, y1) in objects
    ]
    return json.dumps(content)


def generate_layout(layout, seed):
    """Return random files in `layout`, and each image's partition and objects. Stems repeat across partitions."""
    format, image_template, label_template, list_template = LAYOUTS[layout]
    rng = np.random.default_rng(seed)
    files = {}
    expected = {}
    for partition in ("train", "val", "test"):
        for stem in ["1", "é b.2", "x_jpg.rf.0f"][: rng.integers(2, 4)]:
            image_file = image_template.format(p=partition, s=stem)
            label_file = label_template.format(p=partition, s=stem)
            size = tuple(rng.integers(20, 40, 2).tolist())
            top_left = rng.random((rng.integers(stem == "1", 4), 2)) * 9
            boxes = np.hstack([top_left, top_left + rng.uniform(2, 9, top_left.shape)]).round(2).tolist()
            objects = [(int(rng.integers(3)), box) for box in boxes]
            expected[image_file] = partition, [(CLASS_NAMES[label], box) for label, box in objects]
            files[image_file] = size
            if format == "coco":
                files[label_file] = add_coco_image(files.get(label_file), image_file, objects)
            elif format == "voc":
                files[label_file] = make_voc_xml(objects)
            else:
                files[label_file] = make_yolo_text(objects, size)
                files["classes.txt"] = "\n".join(CLASS_NAMES)
            if list_template:
                list_file = list_template.format(p=partition)
                line = partition + stem if format == "voc" else f"data/{image_file}"
                files[list_file] = files.get(list_file, "") + line + "\n"
    return files, expected


def get_image_contents(dataset):
    partitions_by_image = {image: name for name, images in dataset.partitions.items() for image in images.tolist()}
    names = np.array(dataset.class_names)[dataset.boxes.labels].tolist()
    boxes = dataset.boxes.xyxy.round(2).tolist()
    objects = list(zip(names, boxes, strict=True))
    return {
        file: (partitions_by_image.get(index), objects[dataset.boxes.get_image_slice(index)])
        for index, file in enumerate(dataset.files)
    }


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_round_trips_despite_unrelated_files(write_dataset, layout, seed):
    files, expected = generate_layout(layout, seed)
    baseline = read_dataset(write_dataset(files))
    assert (get_image_contents(baseline), baseline.issues) == (expected, ())
    same_stem_images = {
        f"{directory}/{image.split('/')[-1]}": (9, 9) for directory in ("masks", "old/drawn") for image in expected
    }
    if "any name" in layout:  # it is paired by stem alone, so other images with these stems make it ambiguous
        same_stem_images = {file: size for file, size in same_stem_images.items() if file.startswith("masks")}
    with_unrelated_files = read_dataset(write_dataset(UNRELATED_FILES | same_stem_images))
    assert get_image_contents(with_unrelated_files) == expected
    assert (
        with_unrelated_files.get_image_keys(),
        with_unrelated_files.class_names,
        with_unrelated_files.class_ids,
    ) == (
        baseline.get_image_keys(),
        baseline.class_names,
        baseline.class_ids,
    )


def write_sources_file(root, path, *sources, **changes):
    path.write_text(yaml.safe_dump({"stratadet_sources": 1, "root": str(root), "sources": list(sources)} | changes))
    return path


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sources_file_reads_every_layout(write_dataset, tmp_path, layout):
    format, *templates = LAYOUTS[layout]
    files, expected = generate_layout(layout, 0)
    sources = []
    for partition in ("train", "val", "test"):
        image, label, list_file = (template and template.format(p=partition, s="") for template in templates)
        source = {"format": format, "partition": partition, "images": image.rpartition("/")[0], "list": list_file or ""}
        source["annotations"] = label if format == "coco" else label.rpartition("/")[0]
        sources.append(source | ({"classes": "classes.txt"} if format == "yolo" else {}))
    assert (
        get_image_contents(read_dataset(write_sources_file(write_dataset(files), tmp_path / "sources.yaml", *sources)))
        == expected
    )


def test_ambiguous_layout_error_contains_a_usable_draft(write_dataset, tmp_path):
    files = {
        file.format(video): content
        for video in "xy"
        for file, content in (("gt_{}/1.txt", "0 .5 .5 .2 .2"), ("{}/rgb/1.jpg", (9, 9)))
    }
    with pytest.raises(UserError, match=r"x/rgb/1\.jpg or y/rgb/1\.jpg") as error:
        read_dataset(write_dataset(files))
    draft = yaml.safe_load(str(error.value).partition("\n\n")[2])
    draft["sources"][1] |= {"images": "y/rgb", "partition": "val"}
    path = tmp_path / "sources.yaml"
    path.write_text(yaml.safe_dump(draft))
    dataset = read_dataset(path)
    assert (dataset.files.tolist(), dataset.partitions["val"].tolist()) == (["x/rgb/1.jpg", "y/rgb/1.jpg"], [1])
    assert {str(path), *(str(dataset.root / file) for file in files if file.endswith(".txt"))} == set(dataset.inputs)


def test_sources_file_combines_two_formats_in_one_directory(write_dataset, tmp_path):
    voc_files = generate_layout("VOC beside the images", 0)[0]
    files = {
        "a.txt": "0 .5 .5 .2 .2",
        "a.jpg": (9, 9),
        "b.xml": voc_files["train/1.xml"],
        "b.jpg": voc_files["train/1.jpg"],
    }
    sources = [{"format": format, "annotations": ".", "images": "."} for format in ("yolo", "voc")]
    dataset = read_dataset(write_sources_file(write_dataset(files), tmp_path / "sources.yaml", *sources))
    assert (dataset.get_image_keys(), dataset.boxes.counts_per_image.all()) == (["a", "b"], True)


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        ({}, {"stratadet_sources": 2, "new": "key"}, "later stratadet"),
        ({"imgs": "x"}, {}, r"imgs.*sources\[0\]"),
        ({"format": "shapefile"}, {}, "source 1.*shapefile.*voc, coco, yolo"),
        ({"images": "gone"}, {}, "source 1: gone"),
        ({"images": ".."}, {}, "inside the root"),
        ({"format": "coco"}, {}, "no COCO annotations"),
        ({"partition": "holdout"}, {}, "holdout"),
    ],
)
def test_invalid_sources_file_is_rejected(write_dataset, tmp_path, source, changes, message):
    source = {"format": "voc", "annotations": "train", "images": "train"} | source
    with pytest.raises(UserError, match=message):
        read_dataset(
            write_sources_file(
                write_dataset(generate_layout("VOC beside the images", 0)[0]),
                tmp_path / "sources.yaml",
                source,
                **changes,
            )
        )
