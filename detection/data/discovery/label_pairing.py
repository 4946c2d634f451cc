"""Discovery, step 3: pair the label files of a format that has one per image with their images."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, filterfalse

from detection.data.discovery.file_index import (
    ROLE_DIRECTORY,
    FileIndex,
    get_directory_key,
    get_file_name,
    get_parent_directory,
    get_stem,
    group_by_directory,
    list_ancestors,
    normalize_case,
)
from detection.data.discovery.path_resolver import are_masks, has_majority_match, select_exact_names
from detection.data.discovery.sources import AnnotationSource, LabelImagePair, UnknownLayoutError

ImagesByStem = dict[str, list[str]]  # the keys are case-normalized


def pair_labels_with_images(
    file_index: FileIndex,
    label_files: Sequence[str],
    images: Sequence[str],
    list_files: Iterable[str],
    is_explicit: bool = False,
) -> list[AnnotationSource]:
    """Pair label files with images by stem, and return a source for each label directory and image directory.

    Args:
        file_index: The dataset's files.
        label_files: The annotation files, one per image.
        images: The candidate images.
        list_files: Partition lists, which decide among images that have the same stem.
        is_explicit: The user chose `images`, so masks and images of other partitions are candidates too.
    """
    labels_by_directory = group_by_directory(label_files)
    matcher = _ImageMatcher(file_index, labels_by_directory, images, list_files, is_explicit)
    sources = []
    labels_by_image: dict[str, str] = {}
    for label_directory, labels in labels_by_directory.items():
        label_partition = None if is_explicit else file_index.directory_partitions[label_directory]
        images_by_label = matcher.match_directory(label_directory, labels, label_partition)
        pairs_by_directory = defaultdict(list)
        for label in labels:
            image = images_by_label.get(label, "")
            if image and labels_by_image.setdefault(image, label) != label:
                raise UnknownLayoutError(
                    f"In {file_index.root}, {labels_by_image[image]} and {label} both annotate {image}. Remove one."
                )
            pairs_by_directory[get_parent_directory(image or label)].append(LabelImagePair(label, image))
        for image_directory, pairs in pairs_by_directory.items():
            partition = label_partition or file_index.directory_partitions[image_directory]
            sources.append(AnnotationSource(label_directory, image_directory, partition, pairs))
    return sources


class _ImageMatcher:
    """Find the image of each label file, in two passes.

    The first searches the label's own and parallel directories, as images/x is parallel to labels/x. The second
    searches the remaining images nearby.
    """

    def __init__(
        self,
        file_index: FileIndex,
        labels_by_directory: dict[str, list[str]],
        images: Sequence[str],
        list_files: Iterable[str],
        is_explicit: bool,
    ) -> None:
        self._file_index = file_index
        self._list_files = list_files
        self._is_explicit = is_explicit
        self._images_by_directory = group_by_directory(images)
        self._image_groups_by_key: dict[tuple[str, ...], list[list[str]]] = defaultdict(list)
        self._image_directories_below: dict[str, list[str]] = defaultdict(list)
        for directory, directory_images in self._images_by_directory.items():
            self._image_groups_by_key[get_directory_key(directory)].append(directory_images)
            for ancestor in list_ancestors(directory):
                self._image_directories_below[ancestor].append(directory)

        self._parallel_matches = {
            directory: self._match_in_parallel_directories(directory, labels)
            for directory, labels in labels_by_directory.items()
        }
        self._paired_images = {image for matches in self._parallel_matches.values() for image in matches.values()}
        self._paired_directories = set(map(get_parent_directory, self._paired_images))
        self._remaining_images: dict[tuple[str, str | None], ImagesByStem] = {}

    def match_directory(self, label_directory: str, labels: list[str], partition: str | None) -> dict[str, str]:
        """Map the `labels` of one directory to their images. A label with no image is omitted."""
        matches = self._parallel_matches[label_directory]
        unpaired_labels = [label for label in labels if label not in matches]
        if not unpaired_labels:
            return matches
        if matches:
            search_directory = get_parent_directory(min(matches.values()))
        else:
            search_directory = self._find_nearest_parent_with_images(label_directory)
        scope = search_directory, partition
        if scope not in self._remaining_images:
            self._remaining_images[scope] = _group_by_stem(self._iter_remaining_images(*scope))
        nearby_matches = self._match_by_stem(unpaired_labels, self._remaining_images[scope])
        nearby_images = list(nearby_matches.values())
        if self._is_explicit or has_majority_match(nearby_images, len(unpaired_labels), self._images_by_directory):
            return matches | nearby_matches
        return matches

    def _match_in_parallel_directories(self, label_directory: str, labels: list[str]) -> dict[str, str]:
        """Match `labels` in the directories with the same key. Use mask directories only if no other matches."""
        image_groups = self._image_groups_by_key[get_directory_key(label_directory)]
        matches = self._match_by_stem(labels, _group_by_stem(filterfalse(are_masks, image_groups)))
        return matches or self._match_by_stem(labels, _group_by_stem(image_groups))

    def _find_nearest_parent_with_images(self, directory: str) -> str:
        for parent in list_ancestors(directory)[1:]:
            if not ROLE_DIRECTORY.fullmatch(get_file_name(parent)) and self._image_directories_below[parent]:
                return parent
        return ""

    def _iter_remaining_images(self, search_directory: str, partition: str | None) -> Iterable[list[str]]:
        """Yield the unpaired images of each directory below `search_directory` that `partition` may use."""
        search_key = get_directory_key(search_directory)
        for directory in self._image_directories_below[search_directory]:
            images = self._images_by_directory[directory]
            # Several label directories may share images/, but video1/images belongs to video1/labels alone.
            if directory in self._paired_directories and get_directory_key(directory) != search_key:
                continue
            if partition and self._file_index.directory_partitions[directory] not in (partition, None):
                continue
            if self._is_explicit or not are_masks(images, search_directory):
                yield [image for image in images if image not in self._paired_images]

    def _match_by_stem(self, labels: list[str], images_by_stem: ImagesByStem) -> dict[str, str]:
        if not images_by_stem:
            return {}
        matches = {}
        for label in labels:
            candidates = images_by_stem.get(normalize_case(get_stem(label)))
            if candidates:
                matches[label] = self._choose_image(label, candidates) if len(candidates) > 1 else candidates[0]
        return matches

    def _choose_image(self, label: str, images: list[str]) -> str:
        """Choose among `images` with one stem: prefer one in a list, then in the label's directory, then by case."""
        images = [image for image in images if get_file_name(image) in self._listed_names] or images
        images = [image for image in images if get_parent_directory(image) == get_parent_directory(label)] or images
        images = select_exact_names(get_file_name(label)[:-4], images)
        if len(images) > 1:
            raise UnknownLayoutError(
                f"In {self._file_index.root}, the label file {label} could belong to {min(images)} or {max(images)}. "
                "Remove or rename one of these images."
            )
        return images[0]

    @cached_property
    def _listed_names(self) -> set[str]:
        lines = chain.from_iterable(map(self._file_index.read_lines, self._list_files))
        return {get_file_name(line.replace("\\", "/")) for line in lines}


def add_background_images(file_index: FileIndex, sources: list[AnnotationSource]) -> list[AnnotationSource]:
    """Add the images without a label file that share a directory with labeled images, as YOLO stores background."""
    labeled_images = [pair.image for source in sources for pair in source.pairs if pair.image]
    labeled_directories = set(map(get_parent_directory, labeled_images))
    labeled_stems = {image.rpartition(".")[0] for image in labeled_images}
    unlabeled_images = (image for image in file_index.images if image.rpartition(".")[0] not in labeled_stems)
    background_sources = []
    for directory, images in group_by_directory(unlabeled_images).items():
        if directory in labeled_directories:
            pairs = [LabelImagePair("", image) for image in images]
            partition = file_index.directory_partitions[directory]
            background_sources.append(AnnotationSource(directory, directory, partition, pairs))
    return sources + background_sources


def _group_by_stem(image_groups: Iterable[list[str]]) -> ImagesByStem:
    images_by_stem = defaultdict(list)
    for image in chain.from_iterable(image_groups):
        images_by_stem[normalize_case(get_stem(image))].append(image)
    return images_by_stem
