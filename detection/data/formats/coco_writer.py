"""Writing COCO JSON: from the boxes of any dataset, or as a subset of existing COCO files with all their fields."""

from collections.abc import Iterable, Iterator
from itertools import chain, compress, count
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Raw, Struct, json

from detection.data.dataset import Dataset, PartitionIndices, SourceId, generate_unused_ids, get_class_key
from detection.data.discovery.file_index import get_stem, normalize_case
from detection.data.formats.coco_parser import FILE_DESCRIPTION
from detection.data.formats.outlines import build_coco_segmentations
from detection.data.formats.records import OutputFile
from detection.utils.errors import UserError
from detection.utils.files import encode_json, read_json

ANNOTATION_PATH = "annotations/instances_{}.json"  # with the name of the partition
TABLE_NAMES = ("images", "annotations")


def encode_coco_file(dataset: Dataset, image_directory: str = "", origin: str = "") -> bytes:
    """Encode the objects and classes of `dataset` as a COCO file.

    Args:
        dataset: A dataset in any format.
        image_directory: The directory, relative to the dataset root, that each `file_name` is relative to.
        origin: The mark of model-labeled data, for `info.description`. If it is set, annotations keep their scores.
    """
    image_ids = dataset.get_image_keys()
    images = []
    for image_id, file, (width, height) in zip(image_ids, dataset.files.tolist(), dataset.sizes.tolist(), strict=True):
        image = {"id": image_id, "file_name": file.removeprefix(f"{image_directory}/")}
        if width:
            image |= {"width": width, "height": height}
        images.append(image)

    boxes = dataset.boxes
    rows = zip(
        boxes.image_indices.tolist(),
        boxes.labels.tolist(),
        boxes.xywh.round(4).tolist(),
        boxes.area.round(4).tolist(),
        boxes.crowd.tolist(),
        boxes.scores.round(4).tolist(),
        build_coco_segmentations(boxes, dataset.sizes),
        strict=True,
    )
    annotations = []
    for annotation_id, (image_index, label, xywh, area, is_crowd, score, segmentation) in enumerate(rows, 1):
        annotation = {
            "id": annotation_id,
            "image_id": image_ids[image_index],
            "category_id": dataset.class_ids[label],
            "bbox": xywh,
            "area": area,
            "iscrowd": int(is_crowd),
            "segmentation": segmentation,
        }
        if origin:
            annotation["score"] = score
        annotations.append(annotation)

    classes = zip(dataset.class_ids, dataset.class_names, strict=True)
    return encode_json(
        {
            "info": {"description": origin},
            "licenses": [],
            "images": images,
            "annotations": annotations,
            "categories": [{"id": class_id, "name": name} for class_id, name in classes],
        }
    )


def encode_converted_partitions(dataset: Dataset, partitions: PartitionIndices) -> Iterator[OutputFile]:
    """Yield one COCO file per partition of a dataset in any format."""
    for name, image_indices in partitions.items():
        content = encode_coco_file(dataset.select_images(image_indices))
        yield OutputFile(ANNOTATION_PATH.format(name), content, _format_root_remark(dataset.root))


def encode_partitions(dataset: Dataset, partitions: PartitionIndices) -> Iterator[OutputFile]:
    """Yield one COCO file per partition of a COCO dataset. Rows are copied as bytes, so every field is preserved."""
    source_files = _load_source_files(dataset)
    for name, image_indices in partitions.items():
        content, image_directory = _encode_subset(dataset, source_files, image_indices)
        remark = _format_root_remark(image_directory) if image_directory.is_dir() else ""
        yield OutputFile(ANNOTATION_PATH.format(name), content, remark)


def match_rows_to_images(dataset: Dataset, rows: Iterable[tuple[SourceId, str | None]]) -> np.ndarray:
    """Return the dataset's image index for each (id, file_name) row of its COCO files, or -1 for a skipped image.

    Reading preserves the order of the rows, so one pass over both sequences aligns them.
    """
    image_ids = dataset.image_ids.tolist()
    files = dataset.files.tolist()
    image_indices = []
    next_index = 0
    for image_id, file_name in rows:
        is_match = next_index < len(image_ids) and str(image_ids[next_index]) == str(image_id)
        if is_match and file_name and not files[next_index].endswith(file_name):
            row_stem = get_stem(file_name.replace("\\", "/"))
            is_match = normalize_case(get_stem(files[next_index])) == normalize_case(row_stem)
        if is_match:
            image_indices.append(next_index)
            next_index += 1
        else:
            image_indices.append(-1)
    if next_index < len(image_ids):
        raise UserError(
            f"The image {files[next_index]} is not listed in any of the COCO files that were read. "
            "Pass only datasets that have the same annotation format."
        )
    return np.array(image_indices, int)


class RowKeys(Struct, gc=False):
    """The identifying fields of an image or annotation row."""

    id: Any = None
    image_id: SourceId = ""
    category_id: SourceId = ""
    file_name: str | None = None


class SourceFile:
    """One COCO file, whose "images" and "annotations" tables are kept as undecoded rows."""

    def __init__(self, path: Path) -> None:
        self.content = read_json(path, dict[str, Raw], FILE_DESCRIPTION)
        self.rows = {table: self.decode_table(table, Raw) for table in TABLE_NAMES}
        self.row_keys = {table: self.decode_table(table, RowKeys) for table in TABLE_NAMES}
        self.image_indices: dict[str, np.ndarray] = {}  # by table: the dataset's image index of each row, or -1

    def decode_table(self, table: str, row_type: Any) -> list[Any]:
        return json.decode(self.content.get(table, b"[]"), type=list[row_type] | None, strict=False) or []

    def set_image_indices(self, image_indices: np.ndarray) -> None:
        """Store the dataset's image index of each image row, and derive that of each annotation row."""
        image_ids = (str(keys.id) for keys in self.row_keys["images"])
        indices_by_id = dict(zip(image_ids, image_indices.tolist(), strict=True))
        annotation_indices = [indices_by_id[str(keys.image_id)] for keys in self.row_keys["annotations"]]
        self.image_indices = {"images": image_indices, "annotations": np.array(annotation_indices, int)}

    def select_rows(self, table: str, is_selected: np.ndarray) -> Iterable[tuple[Raw, RowKeys, int]]:
        """Return the bytes, keys and image index of each row of `table` whose image is in the mask `is_selected`."""
        image_indices = self.image_indices[table]
        rows = zip(self.rows[table], self.row_keys[table], image_indices.tolist(), strict=True)
        return compress(rows, is_selected[image_indices].tolist())


def _format_root_remark(image_directory: Path) -> str:
    return f" (file names are relative to {image_directory})"


def _load_source_files(dataset: Dataset) -> list[SourceFile]:
    """Load the COCO files of `dataset`, and match their rows to its images."""
    source_files = [SourceFile(path) for path in dataset.sources]
    rows = ((keys.id, keys.file_name) for source in source_files for keys in source.row_keys["images"])
    image_indices = match_rows_to_images(dataset, rows)
    start = 0
    for source in source_files:
        end = start + len(source.rows["images"])
        source.set_image_indices(image_indices[start:end])
        start = end
    return source_files


def _encode_subset(dataset: Dataset, source_files: list[SourceFile], image_indices: np.ndarray) -> tuple[bytes, Path]:
    """Return the COCO file of the images `image_indices`, and the directory that its file names are relative to."""
    is_selected = np.zeros(len(dataset) + 1, bool)  # the extra item is for the index -1
    is_selected[image_indices] = True
    sources = [source for source in source_files if is_selected[source.image_indices["images"]].any()]
    files = dataset.files.tolist()
    prefixes = {
        files[image_index].removesuffix(keys.file_name or "")
        for source in sources
        for _, keys, image_index in source.select_rows("images", is_selected)
    }
    has_common_directory = len(prefixes) == 1 and min(prefixes)[-1:] in ("", "/")
    directory = min(prefixes) if has_common_directory else ""
    if len(sources) == 1 and has_common_directory:
        tables = {table: [row for row, _, _ in sources[0].select_rows(table, is_selected)] for table in TABLE_NAMES}
    else:
        tables = _merge_tables(sources, is_selected, [file.removeprefix(directory) for file in files])
    return json.encode(sources[0].content | tables), dataset.root / directory


def _merge_tables(sources: list[SourceFile], is_selected: np.ndarray, file_names: list[str]) -> dict[str, list[Any]]:
    """Merge the selected rows of several files. Categories are matched by name, and a repeated id is replaced."""

    def generate_unique_ids(table: str) -> Iterator[SourceId]:
        original_ids = [keys.id for source in sources for _, keys, _ in source.select_rows(table, is_selected)]
        unassigned_ids = set(original_ids) - {None}
        new_ids = generate_unused_ids(unassigned_ids)
        for original_id in original_ids:
            yield original_id if original_id in unassigned_ids else next(new_ids)
            unassigned_ids.discard(original_id)

    image_ids = dict(zip(np.flatnonzero(is_selected).tolist(), generate_unique_ids("images"), strict=True))
    annotation_ids = generate_unique_ids("annotations")
    images = []
    annotations = []
    categories = sources[0].decode_table("categories", dict)
    for source in sources:
        category_ids = {
            str(category["id"]): _register_category(category, categories)
            for category in source.decode_table("categories", dict)
        }
        for row, _, image_index in source.select_rows("images", is_selected):
            images.append(_replace_fields(row, id=image_ids[image_index], file_name=file_names[image_index]))
        for row, keys, image_index in source.select_rows("annotations", is_selected):
            annotation_id = next(annotation_ids)
            image_id = image_ids[image_index]
            category_id = category_ids[str(keys.category_id)]
            if (annotation_id, image_id, category_id) == (keys.id, keys.image_id, keys.category_id):
                annotations.append(row)
            else:
                annotations.append(_replace_fields(row, id=annotation_id, image_id=image_id, category_id=category_id))
    return {"images": images, "annotations": annotations, "categories": categories}


def _register_category(category: dict[str, Any], categories: list[dict[str, Any]]) -> SourceId:
    """Return the id of the item of `categories` that has the name of `category`. Append one if there is none."""
    class_key = get_class_key(str(category["name"]))
    matching_ids = [other["id"] for other in categories if get_class_key(str(other["name"])) == class_key]
    if matching_ids:
        # Roboflow's parent category comes first, and may have the name of a class.
        return category["id"] if category["id"] in matching_ids else matching_ids[-1]
    used_ids = {other["id"] for other in categories}
    new_id = next(candidate for candidate in chain([category["id"]], count(1)) if candidate not in used_ids)
    categories.append(category | {"id": new_id})
    return new_id


def _replace_fields(row: Raw, **fields: Any) -> Raw:
    return Raw(json.encode(json.decode(row, type=dict[str, Raw]) | fields))
