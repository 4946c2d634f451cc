"""Validate the names, boxes and images of a dataset, whatever its format."""

import json
from dataclasses import replace

import numpy as np

from detection.data.dataset import Dataset, DatasetIssue
from detection.data.formats.records import validate_name
from detection.data.images import ImageHeader, Size, read_header, verify_image
from detection.data.issue_actions import SKIPPED_ACTION, SKIPPED_IN_TRAINING_ACTION
from detection.data.pixel_checks import check_pixels
from detection.structures.boxes import clip_boxes, compute_box_sizes, has_positive_size
from detection.structures.instances import Instances
from detection.utils.errors import UserError
from detection.utils.files import MAX_JSON_BYTES, read_bytes

ROUNDING_TOLERANCE_PIXELS = 0.01  # a box that crosses the image edge by less is not reported
EXTENT_TOLERANCE_PIXELS = 2  # a box may cross the edge by this much and still count as fitting an image size
MAX_MASK_SIDE = 65_535  # an RLE's pixel count has 32 bits


def require_valid_names(dataset: Dataset) -> None:
    """Raise UserError if the name of a class or an image contains a NUL or a lone surrogate."""
    boxes = dataset.boxes
    for is_path, names in ((False, dataset.class_names), (True, dataset.files.tolist())):
        for index, name in enumerate(names):
            try:
                validate_name(name, is_path=is_path)
            except ValueError as error:
                image_indices = [index] if is_path else boxes.image_indices[boxes.labels == index][:1].tolist()
                raise UserError(f"{_locate_name(dataset, image_indices, name)}: {error}. Correct it.") from error


def drop_invalid_boxes(dataset: Dataset) -> Dataset:
    """Remove empty, inverted, non-finite and duplicate boxes, and add an issue for each."""
    boxes = dataset.boxes
    is_empty = ~(np.isfinite(boxes.xyxy).all(1) & has_positive_size(boxes.xyxy) & (boxes.area > 0))
    is_duplicate = _find_duplicate_boxes(boxes) & ~is_empty
    keep = ~is_empty & ~is_duplicate
    issues = [
        *_list_box_issues(dataset, is_empty, "empty or inverted box", "box left out, image kept"),
        *_list_box_issues(dataset, is_duplicate, "box given twice", "one kept"),
    ]
    if not dataset.has_normalized_boxes():
        _reject_normalized_boxes(dataset, keep)
        is_subpixel = keep & (compute_box_sizes(boxes.xyxy) < 1 - ROUNDING_TOLERANCE_PIXELS).any(1)
        issues += _list_box_issues(dataset, is_subpixel, "box under a pixel wide or high", "kept")
    return replace(dataset, boxes=boxes if keep.all() else boxes[keep]).add_issues(issues)


def check_images(dataset: Dataset) -> Dataset:
    """Verify every image file, and return the usable images, which may be none, each with a known size.

    The `issues` of the result are only those that this check finds.
    """
    sizes = dataset.sizes.tolist()
    is_usable = np.ones(len(dataset), bool)
    issues = []
    headers = {}
    box_extents = np.zeros((len(dataset), 2))
    np.maximum.at(box_extents, dataset.boxes.image_indices, dataset.boxes.xyxy[:, 2:] - EXTENT_TOLERANCE_PIXELS)
    for image_index, file in enumerate(dataset.files.tolist()):
        try:
            header = verify_image(dataset.root / file)
        except OSError as error:
            is_usable[image_index] = False
            kind = "annotation with no image" if isinstance(error, FileNotFoundError) else "damaged or unreadable image"
            issues.append(DatasetIssue(kind, file, SKIPPED_ACTION, str(error)))
            continue
        if header.value_range or header.ignored:
            headers[image_index] = header
        declared_size = tuple(sizes[image_index])
        if declared_size != header.stored_size or header.orientation != 1:
            size, findings = _resolve_labeled_size(dataset, header, declared_size, box_extents[image_index])
            is_usable[image_index] = size is not None
            sizes[image_index] = size or declared_size
            detail = _describe_sizes(dataset, header, declared_size)
            issues += [DatasetIssue(kind, file, action, detail) for kind, action in findings]
    checked = replace(dataset, sizes=np.array(sizes, np.int64).reshape(-1, 2), issues=tuple(issues))
    checked = check_pixels(checked, headers).filter_images(is_usable)
    return checked.add_issues(_list_edge_issues(checked))


def read_labeled_size(dataset: Dataset, image_index: int) -> Size:
    """Return the size that `check_images` would assign to one image."""
    declared_size = tuple(dataset.sizes[image_index].tolist())
    xyxy = dataset.boxes.xyxy[dataset.boxes.get_image_slice(image_index)]
    box_extent = (xyxy[:, 2:] - EXTENT_TOLERANCE_PIXELS).max(0, initial=0)
    header = read_header(dataset.get_image_path(image_index))
    size, _ = _resolve_labeled_size(dataset, header, declared_size, box_extent)
    return size or declared_size


def _locate_name(dataset: Dataset, image_indices: list[int], name: str) -> str:
    """Return the file and line that contain the first invalid character of `name`, raw or as a JSON escape."""
    character = next(character for character in name if character == "\0" or "\ud800" <= character <= "\udfff")
    encodings = json.dumps(character)[1:-1].encode(), character.encode(errors="surrogatepass")
    for path in filter(None, [*map(dataset.get_label_file, image_indices), *dataset.sources]):
        content = read_bytes(path, MAX_JSON_BYTES).lower()
        offset = max(map(content.find, encodings))
        if offset >= 0:
            return f"{path}, line {content.count(b'\n', 0, offset) + 1}"
    return str(dataset.root)


def _find_duplicate_boxes(boxes: Instances) -> np.ndarray:
    """Return a mask of the rows that equal an earlier row in image, label, crowd flag and geometry."""
    # Sorting one hash per row is fast, and leaves only a few candidates for the exact comparison.
    with np.errstate(all="ignore"):
        hashes = (boxes.xyxy * np.sqrt([2, 3, 5, 7])).sum(1) + boxes.image_indices * np.pi
    sorted_hashes = np.sort(hashes)
    repeated_hashes = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
    candidates = np.flatnonzero(np.isin(hashes, repeated_hashes))
    columns = boxes.image_indices, boxes.labels, boxes.crowd, boxes.xyxy
    keys = np.column_stack([column[candidates] for column in columns])
    # Different shapes can have the same bounds, as two that cross like an X do.
    if boxes.polygons is not None:
        keys = np.column_stack([keys, boxes.polygons[candidates].reshape(-1, 8)])
    if boxes.masks is not None:
        corners = np.ceil(np.nan_to_num(boxes.xyxy[candidates, 2:]).clip(1, MAX_MASK_SIDE)).astype(int).tolist()
        counts = [mask.encode(tuple(size)).counts for mask, size in zip(boxes.masks[candidates], corners, strict=True)]
        keys = np.column_stack([keys, np.unique(counts, return_inverse=True)[1]])
    _, first_occurrences = np.unique(keys, axis=0, return_index=True)
    is_duplicate = np.zeros(len(boxes), bool)
    is_duplicate[np.delete(candidates, first_occurrences)] = True
    return is_duplicate


def _reject_normalized_boxes(dataset: Dataset, is_valid: np.ndarray) -> None:
    """Raise UserError if a file's boxes look normalized: all xyxy values are below 2, and some are not integers."""
    boxes = dataset.boxes
    if dataset.source_indices is None:
        box_sources = np.zeros(len(boxes), int)
    else:
        box_sources = dataset.source_indices[boxes.image_indices]
    is_small = is_valid & (boxes.xyxy < 2).all(1)
    for source_index in np.unique(box_sources[is_small]):
        is_in_source = is_valid & (box_sources == source_index)
        if is_small[is_in_source].all() and (boxes.xyxy[is_in_source] % 1).any():
            path = dataset.root if dataset.source_indices is None else dataset.sources[source_index]
            raise UserError(
                f"Every box coordinate in {path} is below 2, so the boxes seem to be normalized, but "
                f"{dataset.format.upper()} boxes are in pixels. Multiply them by each image's width and height."
            )


def _resolve_labeled_size(
    dataset: Dataset, header: ImageHeader, declared_size: Size, box_extent: np.ndarray
) -> tuple[Size | None, list[tuple[str, str]]]:
    """Return the image size that the boxes refer to, or None if it is unusable, and each issue's kind and action.

    `box_extent` is the largest x and y of the image's boxes.
    """
    is_as_stored = header.is_labeled_as_stored(declared_size, exif=dataset.exif, box_extent=box_extent)
    actual_size = header.stored_size if is_as_stored else header.upright_size
    findings = []
    if header.orientation != 1:
        action = "ignored, as it was in labelling" if is_as_stored else "image turned upright"
        if dataset.format == "yolo" and not dataset.exif:
            action += "; YOLO labels cannot tell whether the labelling tool did so: if boxes miss, give --exif ignore"
        findings.append(("EXIF rotation", action))
    if not all(declared_size) or declared_size == actual_size:
        return actual_size, findings

    kind = "declared size differs from the image"
    is_swapped = declared_size[::-1] == actual_size
    if (box_extent <= actual_size).all() and (is_swapped or (box_extent > declared_size).any()):
        return actual_size, [*findings, (kind, "the image's size used, which the boxes fit")]
    if is_swapped:
        return None, [(kind, "left out, since it was turned after labelling")]
    return declared_size, [*findings, (kind, "boxes scaled to the image")]


def _describe_sizes(dataset: Dataset, header: ImageHeader, declared_size: Size) -> str:
    description = "stored {} × {}".format(*header.stored_size)
    if all(declared_size) and dataset.format != "yolo":  # YOLO's sizes come from the image files
        return "declared {} × {}, {}".format(*declared_size, description)
    return description


def _list_edge_issues(dataset: Dataset) -> list[DatasetIssue]:
    """Return an issue for each box that lies partly or entirely outside its image."""
    xyxy = dataset.boxes.xyxy
    clipped = clip_boxes(xyxy, dataset.sizes[dataset.boxes.image_indices])
    is_outside = ~has_positive_size(clipped)
    crosses_edge = ~is_outside & (abs(clipped - xyxy) > ROUNDING_TOLERANCE_PIXELS).any(1)
    # The corners of an oriented box at the edge normally lie outside the image, and are not clipped.
    crosses_edge &= dataset.boxes.polygons is None
    return [
        *_list_box_issues(dataset, crosses_edge, "box past the edge of its image", "clipped for training"),
        *_list_box_issues(dataset, is_outside, "box outside its image", SKIPPED_IN_TRAINING_ACTION),
    ]


def _list_box_issues(dataset: Dataset, mask: np.ndarray, kind: str, action: str) -> list[DatasetIssue]:
    """Return an issue for each box that `mask` selects, except for ignore regions."""
    boxes = dataset.boxes
    mask = mask & ~dataset.get_ignore_mask()
    files = dataset.files[boxes.image_indices[mask]].tolist()
    return [
        DatasetIssue(kind, file, action, f"{dataset.class_names[label]} {xyxy}")
        for file, label, xyxy in zip(files, boxes.labels[mask], boxes.xyxy[mask].round(2).tolist(), strict=True)
    ]
