"""COCO JSON: finding the annotation files, and merging them into one dataset.

Layout: one JSON file per partition, with `images`, `annotations` and `categories`, such as
annotations/instances_val2017.json beside val2017/, or valid/_annotations.coco.json among its images.
Coordinates: `bbox` is [x, y, width, height] in 0-based pixels, where (x, y) is the top left corner. `segmentation`
has polygons or a run-length encoding (RLE). An oriented box is one polygon of four vertices.

`coco_parser` reads one file, and `coco_writer` writes the format.
"""

import mmap
import re
from itertools import islice

from detection.data.dataset import Dataset, DatasetIssue, concatenate_datasets
from detection.data.discovery.file_index import FileIndex, get_file_name, get_parent_directory
from detection.data.discovery.sources import AnnotationSource, Layout, UnknownLayoutError
from detection.data.formats.coco_parser import read_coco_file
from detection.data.formats.image_lookup import build_sources, create_resolver_cache
from detection.data.formats.records import build_conflict_error, build_dataset, build_parse_issue
from detection.data.issue_actions import SKIPPED_ACTION
from detection.utils.errors import UserError

SUFFIXES = (".json",)
HAS_FILE_PER_IMAGE = False
COCO_FILE_NAME = re.compile(r"instances|coco|^(annotations?|result|train|val|valid|test)\d*\.json", re.IGNORECASE)
OTHER_TASK_FILE_NAME = re.compile("captions|person_keypoints|stuff|panoptic|image_info|labels_")
# Any three of these keys identify a COCO file, unless all are among those that a results file can also have.
IMAGE_KEYS = (b'"images"', b'"file_name"')
RESULT_KEYS = (b'"categories"', b'"image_id"', b'"bbox"')
MIN_KEY_COUNT = 3
READ_ORDER = ("train", "val", None, "test")  # the first file determines the class ids


def find_files(file_index: FileIndex) -> list[str]:
    """Return the COCO files. Beside instances_*.json, those of the official release's other tasks are skipped."""
    files = file_index.get_files(".json")
    if any(get_file_name(file).startswith("instances") for file in files):
        files = [file for file in files if not OTHER_TASK_FILE_NAME.match(get_file_name(file))]
    return [file for file in files if _is_coco_file(file_index, file)]


def detect_layout(file_index: FileIndex, files: list[str]) -> Layout:
    return Layout(build_sources(file_index, files), covers_all_images=files == find_files(file_index))


def read(file_index: FileIndex, layout: Layout) -> Dataset:
    """Read each source's file, and merge the files by class name."""
    get_resolver = create_resolver_cache(file_index)
    datasets = {}
    issues = []
    for source in sorted(layout.sources, key=lambda source: READ_ORDER.index(source.partition)):
        try:
            datasets[source] = read_coco_file(file_index, source, get_resolver(source.images), layout.task)
        except UnknownLayoutError:
            raise
        except UserError as error:
            issues.append(build_parse_issue(source.annotations, error))
    for source in _find_redundant_sources(datasets, set(file_index.images)):
        del datasets[source]
        issues.append(DatasetIssue("file that repeats the partitions'", source.annotations, SKIPPED_ACTION))
    _reject_conflicts(file_index, datasets)
    parts = list(datasets.values()) or [build_dataset(file_index, "coco", [], [], task=layout.task)]
    return concatenate_datasets(parts).add_issues(issues)


def _is_coco_file(file_index: FileIndex, file: str) -> bool:
    """Identify a COCO file by its keys, or by its name, so that a corrupt one is reported instead of ignored."""
    head = file_index.read_head(file)
    has_coco_name = bool(COCO_FILE_NAME.search(get_file_name(file)))
    if not head:
        return has_coco_name
    if re.match(rb"\W*?\[\s*\{", head):  # a list of predictions, or of a labeling tool's tasks
        return False
    if b'"box2d"' in head:  # Scalabel's export, which may have a COCO file's name and the key "categories"
        return False
    with (
        (file_index.root / file).open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        keys = list(islice((key for key in (*IMAGE_KEYS, *RESULT_KEYS) if content.find(key) >= 0), MIN_KEY_COUNT))
        is_complete_object = re.match(rb'\W*?\{\s*"', head) and content[-1024:].rstrip().endswith(b"}")
    if len(keys) == MIN_KEY_COUNT and keys[0] in IMAGE_KEYS:
        return True
    return has_coco_name and (bool(keys) or not is_complete_object)


def _find_redundant_sources(
    datasets: dict[AnnotationSource, Dataset], existing_images: set[str]
) -> list[AnnotationSource]:
    """Return the files, such as all.json and trainval.json, that are the disjoint union of several partition files."""

    def get_images(source: AnnotationSource) -> set[str]:
        # The directory of a missing image is only a guess, so such images are compared by name.
        files = datasets[source].files.tolist()
        return {file if file in existing_images else get_file_name(file) for file in files}

    candidates = [
        source for source in datasets if not source.partition or "trainval" in get_file_name(source.annotations).lower()
    ]
    if not candidates or len(candidates) == len(datasets):
        return []
    partition_images = [get_images(source) for source in datasets.keys() - candidates]

    def is_disjoint_union(images: set[str]) -> bool:
        subsets = [subset for subset in partition_images if subset and subset <= images]
        return len(subsets) > 1 and sum(map(len, subsets)) == len(set().union(*subsets)) == len(images)

    return [source for source in candidates if is_disjoint_union(get_images(source))]


def _reject_conflicts(file_index: FileIndex, datasets: dict[AnnotationSource, Dataset]) -> None:
    """Raise UnknownLayoutError if two files annotate one image, unless two partitions merely share it.

    If test.json has other boxes for train/1.jpg than train.json has, they belong to a missing test/1.jpg.
    """
    if len(datasets) < 2:
        return

    def list_boxes(source: AnnotationSource, image_index: int) -> list[list[float]]:
        boxes = datasets[source].boxes
        return sorted(boxes.xyxy[boxes.get_image_slice(image_index)].tolist())

    first_occurrences: dict[str, tuple[AnnotationSource, int]] = {}
    for source, dataset in datasets.items():
        for image_index, image in enumerate(dataset.files.tolist()):
            first_source, first_index = first_occurrences.setdefault(image, (source, image_index))
            if first_source is source:
                continue
            is_in_partition_directory = file_index.directory_partitions[get_parent_directory(image)]
            has_other_boxes = list_boxes(source, image_index) not in ([], list_boxes(first_source, first_index))
            if first_source.partition == source.partition or (is_in_partition_directory and has_other_boxes):
                raise build_conflict_error(file_index.root, first_source.annotations, source.annotations, image)
