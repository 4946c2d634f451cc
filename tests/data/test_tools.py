"""The labeling tools' formats, each written here as its tool writes it."""

import json

import numpy as np
import pytest

from detection.data import read_dataset
from detection.utils.errors import UserError

SIZE = (200, 100)
EXPECTED_BOXES = {
    "a é": [("cat", 10, 20, 50, 60), ("big dog", 100, 5, 150.5, 95)],
    "b": [("cat", 0, 0, 200, 100)],
    "test_c": [],
}
IMAGES = {f"images/{stem}.jpg": SIZE for stem in EXPECTED_BOXES}


def format_boxes(template, boxes, separator=""):
    """Fill `template` for each box: l, t, r, b are its edges, w, h its size, and x, y its center."""
    texts = []
    for name, left, top, right, bottom in boxes:
        edges = {"l": left, "t": top, "r": right, "b": bottom}
        size = {"w": right - left, "h": bottom - top}
        center = {"x": (left + right) / 2, "y": (top + bottom) / 2}
        texts.append(template % ({"name": name} | edges | size | center))
    return separator.join(texts)


def build_region(**value):
    return {"id": str(value), "original_width": 200, "original_height": 100, "value": value}


def build_percent_box(name, left, top, right, bottom):
    return {"x": left / 2, "y": top, "width": (right - left) / 2, "height": bottom - top, "rectanglelabels": [name]}


def build_task(image, *results, **fields):
    return {"annotations": [{"completed_by": 1, "result": list(results)}], "data": {"image": image}} | fields


def build_table(header, box_row, background_row):
    """Return a CSV export of EXPECTED_BOXES. In both row templates, @ stands for the image stem."""
    rows = [
        format_boxes(box_row.replace("@", stem), boxes, "\n") or background_row.replace("@", stem)
        for stem, boxes in EXPECTED_BOXES.items()
    ]
    return {"labels.csv": "\n".join([header, *rows])}


CVAT_BOX = '<box label="%(name)s" xtl="%(l)s" ytl="%(t)s" xbr="%(r)s" ybr="%(b)s"/>'
LABELME_SHAPE = (
    '{"label": "%(name)s", "points": [[%(r)s, %(t)s], [%(l)s, %(b)s]], "shape_type": "rectangle", "group_id": 1}'
)
CREATEML_BOX = '{"label": "%(name)s", "coordinates": {"x": %(x)s, "y": %(y)s, "width": %(w)s, "height": %(h)s}}'
CREATEML_ENTRIES = {
    stem: f'{{"image": "{stem}.jpg", "annotations": [{format_boxes(CREATEML_BOX, EXPECTED_BOXES[stem], ",")}]}}'
    for stem in EXPECTED_BOXES
}
EXPORTS = {
    "cvat": {
        "annotations.xml": "<annotations>\n"
        + "".join(
            f'<image name="{stem}.jpg">{format_boxes(CVAT_BOX, EXPECTED_BOXES[stem])}</image>\n'
            for stem in EXPECTED_BOXES
        )
        + "</annotations>"
    },
    "labelstudio": {
        "result.json": json.dumps(
            [
                build_task(
                    f"/data/upload/1/0a1b2c3d-{stem.replace(' ', '_')}.jpg",
                    *(build_region(**build_percent_box(*box)) for box in boxes),
                )
                for stem, boxes in EXPECTED_BOXES.items()
            ]
        )
    },
    "labelstudio, min": {
        "min.json": json.dumps(
            [
                {
                    "image": f"/data/local-files/?d=x/{stem}.jpg",
                    "label": [build_percent_box(*box) for box in boxes],
                    "annotation_id": 1,
                }
                for stem, boxes in EXPECTED_BOXES.items()
            ]
        )
    },
    "labelme": {
        f"images/{stem}.json": f'{{"shapes": [\n{format_boxes(LABELME_SHAPE, EXPECTED_BOXES[stem], ",")}]}}'
        for stem in EXPECTED_BOXES
    },
    "createml": {"_annotations.createml.json": f"[{','.join(reversed(CREATEML_ENTRIES.values()))}]"},
    "createml, one file per image": {f"images/{stem}.json": f"[{text}]" for stem, text in CREATEML_ENTRIES.items()},
    "huggingface": {
        "images/metadata.jsonl": "".join(
            f'{{"file_name": "{stem}.jpg", "objects": {{'
            f'"bbox": [{format_boxes("[%(l)s, %(t)s, %(w)s, %(h)s]", boxes, ",")}], '
            f'"category": {json.dumps([box[0] for box in boxes])}}}}}\n'
            for stem, boxes in EXPECTED_BOXES.items()
        )
    },
    "kitti": {f"calib/{stem}.txt": "P0: " + "7.2e+02 " * 12 for stem in EXPECTED_BOXES}
    | {
        f"label_2/{stem}.txt": format_boxes(
            "%(name)s 0 0 -1.5 %(l)s %(t)s %(r)s %(b)s 1 1 3 1 1 2 0\n", EXPECTED_BOXES[stem]
        )
        for stem in EXPECTED_BOXES
    },
    "csv": build_table(
        "filename,width,height,class,xmin,ymin,xmax,ymax", "@.jpg,200,100,%(name)s,%(l)s,%(t)s,%(r)s,%(b)s", "@.jpg"
    ),
    "csv, centers": build_table("W\tH\tcx\tcy\tLabel\tImage", "%(w)s\t%(h)s\t%(x)s\t%(y)s\t%(name)s\t@", "\t\t\t\t\t@"),
    "csv, one cell": build_table(
        "image_id,width,bbox,label", '@,200,"[%(l)s, %(t)s, %(w)s, %(h)s]",%(name)s', "@,200,[],"
    ),
    "csv, from a spreadsheet": {
        "x.csv": 'Y min;Y max;X min;X max;Class;File name;Note\n20;60;10;50;cat ;C:\\x\\a é.jpg;"a;\nb"\n'
        "0;100;0;200;cat;b.jpg;\n;;;;;;\n5;95;100;150,5;big dog;C:\\x\\a é.jpg;\n;;;;;test_c.jpg;\n"
    },
    "csv, under a title": build_table(
        "sep=;\nPets\n\nfile;label;x;y;w;h", "@.jpg;%(name)s;%(l)s;%(t)s;%(w)s;%(h)s", "@.jpg"
    ),
    "csv, Open Images": {
        "class-descriptions-boxable.csv": "/m/1,cat\n/m/2,big dog\n",
        "boxes.csv": "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf\na é,x,/m/1,1,.05,.25,.2,.6,0\n"
        "a é,x,/m/2,1,.5,.7525,.05,.95,0\nb,x,/m/1,1,0,1,0,1,0\ntest_c\n",
    },
}


def get_boxes(dataset):
    boxes = dataset.boxes
    rows = [(dataset.class_names[label], *xyxy) for label, xyxy in zip(boxes.labels, boxes.xyxy.round(6), strict=True)]
    return {stem: rows[boxes.get_image_slice(image_index)] for image_index, stem in enumerate(dataset.image_ids)}


@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.parametrize("encode_text", [str, lambda text: text and "\ufeff" + text.replace("\n", "\r\n")])
def test_every_export_gives_the_same_boxes(write_dataset, name, encode_text):
    dataset = read_dataset(write_dataset(IMAGES | {file: encode_text(text) for file, text in EXPORTS[name].items()}))
    assert (dataset.format, get_boxes(dataset), dataset.issues) == (name.partition(",")[0], EXPECTED_BOXES, ())
    assert (dataset.files.tolist(), dataset.partitions) == (list(IMAGES), {})


@pytest.mark.parametrize("name", [name for name in EXPORTS if name != "kitti"])  # its file names equal YOLO's
def test_yolo_takes_precedence_and_skips_images_labeled_only_in_the_export(write_dataset, name):
    yolo = IMAGES | {"labels/b.txt": "0 .5 .5 .5 .5", "classes.txt": "x"}
    root = write_dataset(yolo | EXPORTS[name])
    format = name.partition(",")[0]
    assert get_boxes(read_dataset(root))["b"] == [("x", 50, 25, 150, 75)]
    assert len(read_dataset(root)) == (1 if "images/b.json" in EXPORTS[name] else 2)
    assert get_boxes(read_dataset(root, format)) == EXPECTED_BOXES


@pytest.mark.parametrize("name", EXPORTS)
def test_corrupt_export_is_read_or_raises_user_error(write_dataset, name):
    root = write_dataset(IMAGES | EXPORTS[name])
    rng = np.random.default_rng(0)
    file, text = next((file, text) for file, text in EXPORTS[name].items() if "50" in text or ".7525" in text)
    messages = []
    for offset in rng.integers(len(text), size=25):
        replacement = rng.choice(['"', "", "null", "[]", "x", "\n"])
        (root / file).write_text(text[:offset] + replacement + text[offset + 2 :], "utf-8")
        try:
            read_dataset(root)
        except UserError as error:
            messages.append(str(error))
    assert any(file in message for message in messages)


def test_cvat_tracks_skip_the_frames_where_they_are_outside(write_dataset):
    xml = """<annotations><meta><task><start_frame>2</start_frame><stop_frame>4</stop_frame></task></meta>
    <track label="a"><box frame="2" outside="0" xtl="10" ytl="40" xbr="50" ybr="60" rotation="90"/>
    <box frame="3" outside="1" xtl="1" ytl="1" xbr="5" ybr="6"/></track>
    <track label="b"><polygon frame="4" outside="0" points="5,1;9,4;2,8"/></track>
    <track label="c"><ellipse frame="4" outside="0" cx="50" cy="50" rx="20" ry="10" rotation="90"/></track>
    <track label="d"><mask frame="4" outside="0" left="3" top="4" width="5" height="6" rle="0, 30"/></track>
    </annotations>"""
    root = write_dataset({"annotations.xml": xml} | {f"images/frame_00000{number}.PNG": SIZE for number in range(6)})
    assert get_boxes(read_dataset(root / "annotations.xml")) == {
        "frame_000002": [("a", 20, 30, 40, 70)],
        "frame_000003": [],
        "frame_000004": [("b", 2, 1, 9, 8), ("c", 40, 30, 60, 70), ("d", 3, 4, 8, 10)],
    }


def test_label_studio_selects_one_annotation_per_task_and_rotates_boxes_in_pixels(write_dataset):
    rotated = build_region(x=50, y=10, width=20, height=10, rotation=90, rectanglelabels=["rotated"])
    shape = build_region(x=10, y=10, width=10, height=10)
    label = shape | {"value": shape["value"] | {"labels": ["late"]}}
    annotations = [
        {"result": [shape, label], "updated_at": "2024-02"},
        {"result": [rotated], "updated_at": "2024-01"},
        {"result": [], "updated_at": "2024-03", "was_cancelled": True},
    ]
    unlabeled_task = build_task("test_c.jpg", annotations=[], predictions=[{"result": [rotated]}])
    tasks = [
        build_task("s3://x/a%20%C3%A9.jpg?key=1", rotated),
        build_task("b.jpg", annotations=annotations),
        unlabeled_task,
    ]
    dataset = read_dataset(write_dataset(IMAGES | {"project.json": json.dumps(tasks)}))
    assert get_boxes(dataset) == {"a é": [("rotated", 90, 10, 100, 50)], "b": [("late", 20, 10, 40, 20)]}
    assert [issue.file for issue in dataset.issues] == ["images/b.jpg", "images/test_c.jpg"]


def test_json_min_repeats_a_task_for_each_annotation(write_dataset):
    many_points = {"points": [[5, 10], [25, 30]] * 100, "polygonlabels": ["late"]}
    rows = [("2", many_points), ("1", build_percent_box("early", 1, 2, 3, 4))]
    rows = [{"image": "0a1b2c3d-a_e\u0301.jpg", "tag": [shape], "updated_at": timestamp} for timestamp, shape in rows]
    assert get_boxes(read_dataset(write_dataset(IMAGES | {"min.json": json.dumps(rows)}))) == {
        "a é": [("late", 10, 10, 50, 30)]
    }


def test_image_name_is_case_insensitive_and_boxes_without_a_class_are_reported(write_dataset):
    dataset = read_dataset(write_dataset(IMAGES | {"x.csv": "image,x1,y1,x2,y2\nb.jpg,1,2,3,4\nB.JPG,5,6,7,8"}))
    assert get_boxes(dataset) == {"b": [("object", 1, 2, 3, 4), ("object", 5, 6, 7, 8)]}
    assert [issue.kind for issue in dataset.issues].count("box with no class") == 2
    assert dataset.get_label_file(0) == dataset.root / "x.csv"


def test_labelme_merges_grouped_polygons_and_is_not_detected_as_coco_by_its_file_name(write_dataset):
    shapes = [{"label": "a", "group_id": 0, "points": [[x, 1], [x + 5, 2], [x, 9]]} for x in (0, 20)]
    shapes += [{"label": "o", "shape_type": "circle", "points": [[50, 50], [53, 54]]}]
    shapes += [{"label": "p", "shape_type": "point", "points": [[1, 1]]}]
    dataset = read_dataset(write_dataset({"test1.jpg": SIZE, "test1.json": json.dumps({"shapes": shapes})}))
    assert get_boxes(dataset) == {"test1": [("a", 0, 1, 25, 9), ("o", 45, 45, 55, 55)]}


def test_ignore_regions_are_crowds_and_numeric_classes_keep_their_ids(write_dataset):
    rows = "DontCare -1 -1 -10 1 2 3 4 -1 -1 -1 -1000 -1000 -1000 -10\nCar 0 0 0 5 6 7 8 1 1 1 1 1 1 1"
    kitti = read_dataset(write_dataset({"label_2/a.txt": rows, "image_2/a.png": SIZE}))
    assert (kitti.class_names, kitti.boxes.crowd.tolist()) == (("Car",), [True, False])
    line = '{"file_name": "a.png", "objects": [{"bbox": [1, 2, 3, 4], "category": 1}]}'
    hub = read_dataset(write_dataset({"val/metadata.jsonl": line, "val/a.png": SIZE, "classes.txt": "x\ny"}, "hub"))
    assert (hub.class_names, hub.class_ids, list(hub.partitions)) == (("y",), (1,), ["val"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"x.csv": "image,x,y,w,h\nb.jpg,.5,.5,.2,.2"}, "corner or the center"),
        ({"x.csv": "image,x1,y1,x2,y2\nb.jpg,1,2,3,4\nb.jpg,1,5,2,5,3,4"}, "line 3: the row has more cells"),
        ({"x.csv": 'image,x1,y1,x2,y2\n"b.jpg,1,2,3,4'}, r"x\.csv, line 2"),
        ({"x.csv": 'image,x1,y1,x2,y2\nb.jpg,1.5,2,"1,250",4'}, "1,250 may have a thousands separator"),
        ({"x.csv": "image;x1;y1;x2;y2\nb.jpg;1,5;2;1.250;4"}, "1.250 may have a thousands separator"),
        (dict.fromkeys(("x.csv", "y.csv"), "image,x1,y1,x2,y2\nb.jpg,1,2,3,4"), "both annotate"),
        (EXPORTS["csv"] | EXPORTS["cvat"], "--format cvat or --format csv"),
    ],
)
def test_ambiguous_files_are_rejected(write_dataset, files, message):
    with pytest.raises(UserError, match=message):
        read_dataset(write_dataset(IMAGES | files))
