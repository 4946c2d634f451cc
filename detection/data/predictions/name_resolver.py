"""Resolve the image and class ids and names of a predictions file against a dataset."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from os.path import commonprefix, splitext

import numpy as np

from detection.data.checks import read_labeled_size
from detection.data.classes import ClassIndex
from detection.data.dataset import Dataset, SourceId
from detection.data.discovery.file_index import get_file_name, get_stem, normalize_case
from detection.utils.errors import UserError

CLASS_ID_HINT = "define the ids with --class-names, --class-ids or --id-offset"


class NameResolver:
    """Look up images and classes. A failed lookup raises LookupError with a message for the user.

    An image id or name that several partitions use refers to the image in `evaluated_indices`.
    """

    def __init__(self, dataset: Dataset, evaluated_indices: np.ndarray) -> None:
        self.dataset = dataset
        self.evaluated_indices = set(evaluated_indices.tolist())
        self.classes = ClassIndex(dataset.class_names)
        # Each COCO file has its own class ids, and results use the ids of the file that lists their images.
        if dataset.source_indices is None:
            source_indices = np.zeros(len(evaluated_indices))
        else:
            source_indices = dataset.source_indices[evaluated_indices]
        _, first_positions = np.unique(source_indices, return_index=True)
        self._class_ids_by_source = [
            dataset.select_images(evaluated_indices[[position]]).class_ids for position in first_positions
        ]
        self._label_lookups = list(map(_index_by_id, self._class_ids_by_source))
        self._image_sizes: dict[int, tuple[int, ...]] = {}

    @cached_property
    def images_by_stem(self) -> dict[str, list[int]]:
        """Image indices by case-normalized stem."""
        indices = defaultdict(list)
        for image_index, file in enumerate(self.dataset.files.tolist()):
            indices[_split_path_reversed(file)[0]].append(image_index)
        return dict(indices)

    def resolve_image_id(self, image_id: SourceId, is_stem: bool = False) -> int:
        """Return the index of the image with this id, or with this file stem if `is_stem`."""
        candidates = self._find_images_by_id(image_id, is_stem)
        if not candidates:
            raise LookupError(
                f"image_id {image_id!r} is not in the dataset. Remove the prediction, pass the dataset that it was "
                "made on, or define the ids with --image-ids or --image-offset."
            )
        return self._select_unique_image(candidates, f"image_id {image_id!r}")

    def resolve_image_name(self, name: str) -> int:
        """Return the image index for the first field of a VOC devkit line: a stem, else an id, else a file name."""
        try:
            return self.resolve_image_file(f"{name}.jpg")
        except LookupError:
            return self.resolve_image_id(name) if name in self._images_by_id else self.resolve_image_file(name)

    def resolve_image_file(self, file: str) -> int:
        """Return the index of the image with the stem of `file`, whose path may come from another machine.

        Among equal stems, choose the image that has the most parent directories in common with `file`.
        """
        parts = _split_path_reversed(file)
        candidates = self.images_by_stem.get(parts[0], [])
        common_lengths = [
            len(commonprefix([parts, _split_path_reversed(candidate_file)]))  # noqa: RUF071
            for candidate_file in self.dataset.files[candidates]
        ]
        max_length = max(common_lengths, default=0)
        candidates = [index for index, length in zip(candidates, common_lengths, strict=True) if length == max_length]
        name = get_file_name(file.replace("\\", "/"))
        candidates = self._filter_by_exact_name(candidates, name)
        return self._select_unique_image(candidates, f"image {splitext(name)[0]!r}")  # noqa: PTH122

    def is_shared_image_id(self, image_id: SourceId, is_stem: bool) -> bool:
        """Return whether several images have `image_id`, and at least one of them is evaluated."""
        candidates = self._find_images_by_id(image_id, is_stem)
        return len(candidates) > 1 and not self.evaluated_indices.isdisjoint(candidates)

    def resolve_class_id(self, class_id: SourceId, ordered_names: Sequence[str] | None = None) -> str:
        """Return the class name for one of the dataset's class ids, or for an index into `ordered_names`."""
        if ordered_names is not None:
            if str(class_id).isdecimal() and int(class_id) < len(ordered_names):
                return ordered_names[int(class_id)]
            raise LookupError(
                f"class {class_id!r} is not an index of the {len(ordered_names)} classes, which count from 0. "
                f"Remove the prediction, or {CLASS_ID_HINT}."
            )
        labels = {lookup[class_id][0] for lookup in self._label_lookups if class_id in lookup}
        if len(labels) == 1:
            return self.dataset.class_names[labels.pop()]
        if labels:
            raise LookupError(
                f"category_id {class_id!r} differs between the dataset's annotation files. "
                "Pass --partition to evaluate the images of one file."
            )
        if class_id in self.dataset.merged_ids:
            return self.dataset.merged_ids[class_id]
        first_classes = zip(self._class_ids_by_source[0][:3], self.dataset.class_names, strict=False)
        examples = ", ".join(f"{known_id!r} for {name}" for known_id, name in first_classes)
        raise LookupError(
            f"category_id {class_id!r} is not in the dataset. Use the dataset's ids ({examples}), or {CLASS_ID_HINT}."
        )

    def get_image_sizes(self, image_indices: np.ndarray) -> np.ndarray:
        """Return the N × 2 widths and heights for `image_indices`, which may repeat."""
        distinct_indices, inverse = np.unique(image_indices, return_inverse=True)
        return np.reshape([self._get_image_size(index) for index in distinct_indices.tolist()], (-1, 2))[inverse]

    @cached_property
    def _images_by_id(self) -> dict[SourceId, list[int]]:
        return _index_by_id(self.dataset.image_ids.tolist())

    @cached_property
    def _images_by_stem_as_id(self) -> dict[SourceId, list[int]]:
        return _index_by_id(map(get_stem, self.dataset.files.tolist()))

    def _get_image_size(self, image_index: int) -> tuple[int, ...]:
        """Return the size that the ground truth refers to, or the declared size if the image cannot be read."""
        if image_index not in self._image_sizes:
            try:
                self._image_sizes[image_index] = read_labeled_size(self.dataset, image_index)
            except OSError as error:
                if not self.dataset.sizes[image_index].all():
                    raise UserError(
                        f"Normalized or resized boxes need the size of {self.dataset.get_image_path(image_index)}, "
                        "which cannot be read. Add the image, or declare its width and height in the annotations."
                    ) from error
                self._image_sizes[image_index] = tuple(self.dataset.sizes[image_index].tolist())
        return self._image_sizes[image_index]

    def _find_images_by_id(self, image_id: SourceId, is_stem: bool) -> list[int]:
        candidates = (self._images_by_stem_as_id if is_stem else self._images_by_id).get(image_id)
        if candidates is None and isinstance(image_id, str):  # YOLO tools write the file's stem or name as the id
            return self._filter_by_exact_name(self.images_by_stem.get(normalize_case(get_stem(image_id)), []), image_id)
        return candidates or []

    def _filter_by_exact_name(self, candidates: list[int], name: str) -> list[int]:
        """If several `candidates` are evaluated, keep those with exactly this `name`, or else exactly its stem."""
        names = {
            index: get_file_name(self.dataset.files[index]) for index in candidates if index in self.evaluated_indices
        }
        if len(names) <= 1:
            return candidates
        same_name = [index for index, candidate_name in names.items() if candidate_name == name]
        same_stem = [index for index, candidate_name in names.items() if get_stem(candidate_name) == get_stem(name)]
        return same_name or same_stem or candidates

    def _select_unique_image(self, candidates: list[int], description: str) -> int:
        """Return the one evaluated image among `candidates`, or the first candidate if none is evaluated."""
        if not candidates:
            raise LookupError(
                f"{description} is not in the dataset. Remove the prediction, or pass the dataset that it was made on."
            )
        evaluated = [index for index in candidates if index in self.evaluated_indices]
        if len(evaluated) > 1:
            first_file, second_file = self.dataset.files[evaluated[:2]]
            raise LookupError(
                f"{description} could be {first_file} or {second_file}. Pass --partition, add each image's path as "
                "file_name, or pass the annotation file that the predictions were made on as DATA."
            )
        return (evaluated or candidates)[0]


def _split_path_reversed(file: str) -> list[str]:
    """Return the stem, the parent directories from the innermost, and "", which makes an identical path match best."""
    return [*splitext(normalize_case(file).replace("\\", "/"))[0].split("/")[::-1], ""]  # noqa: PTH122


def _index_by_id(ids: Iterable[SourceId]) -> dict[SourceId, list[int]]:
    """Map each id, and also its numeric forms, to its positions in `ids`. An exact id takes precedence."""
    exact_positions = defaultdict(list)
    numeric_positions = defaultdict(list)
    for position, source_id in enumerate(ids):
        exact_positions[source_id].append(position)
        # pycocotools needs integers, so results have 5 and 2008000008 for VOC's "000005" and "2008_000008".
        digits = str(source_id).replace("_", "")
        if digits.isdecimal():
            for numeric_id in (int(digits), str(int(digits))):
                numeric_positions[numeric_id].append(position)
    return {**numeric_positions, **exact_positions}
