"""Writing a model's detections as label files (`predict --save-labels`), for correction in a labeling tool."""

import os
from collections.abc import Sequence
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from detection.api.prelabel_images import ImageStore
from detection.data import Dataset, Instances, read_dataset
from detection.data.discovery.file_index import FileIndex, get_parent_directory, get_stem
from detection.data.discovery.layouts import AnnotationParseError
from detection.data.formats import annotation_writers, coco_writer, voc
from detection.data.formats.annotation_writers import CLASS_LIST_NAME, MODEL_LABELED_MARK
from detection.data.formats.records import encode_lines
from detection.data.formats.yolo_settings import YoloSettings, find_settings_file
from detection.data.images import read_header
from detection.data.model_labels import mark_yolo_files
from detection.inference.detections import Detections
from detection.inference.thresholds import Threshold, get_class_thresholds
from detection.structures.boxes import has_positive_size
from detection.utils.errors import UserError, format_count
from detection.utils.files import open_atomic
from detection.utils.log import log

RANKING_FILE = "label_next.txt"  # its presence also identifies a directory that --save-labels created
LOGGED_FILE_COUNT = 3


class PrelabelWriter:
    """Write label files for the images that `directory` has no labels for. Existing labels are never changed.

    The caller predicts with `min_scores`, stores the results in `detections_by_file`, and then calls `write`.
    """

    def __init__(self, directory: Path, label_format: str, class_names: Sequence[str], threshold: Threshold) -> None:
        self.directory = directory
        self.label_format = label_format
        self.class_names = tuple(class_names)
        self.thresholds = get_class_thresholds(threshold, class_names)
        # A detection between half the threshold and the threshold is not written, but adds to the image's uncertainty.
        self.min_scores = dict(zip(class_names, (self.thresholds / 2).tolist(), strict=True))
        self.detections_by_file: dict[Path, Detections] = {}
        self.image_store = ImageStore(directory, label_format)
        self.relative_paths: dict[Path, str] = {}  # of each input file inside `directory`
        # A directory that the user created gets no ranking file and no lists for CVAT.
        self.is_managed = (directory / RANKING_FILE).exists() or not any(directory.glob("[!.]*"))
        # Validate the directory now, so that an error is raised before any prediction.
        self._read_stored_labels()
        if self.is_managed:
            self.image_store.list_symlinks()

    def write(self) -> None:
        """Write the new labels. After an interruption at any point, the same call completes the directory."""
        with self.image_store.begin_write() as was_interrupted:
            if self.is_managed:
                (self.directory / RANKING_FILE).touch()
                self.image_store.replace_symlinks()
            self._read_stored_labels()
            self.relative_paths = self.image_store.assign_paths(list(self.detections_by_file), self.labeled_images)
            new_files = [file for file in self.detections_by_file if not self._is_labeled(self.relative_paths[file])]
            ranked_files = self._write_ranking(new_files, was_interrupted)
            self._write_labels(new_files)
            if self.is_managed:
                self._write_cvat_lists()
        summary = f"Labeled {format_count(len(new_files), 'image')}"
        skipped_count = len(self.detections_by_file) - len(new_files)
        if skipped_count:
            summary += f"; skipped {skipped_count:,} that already had labels"
        log.info(summary)
        if ranked_files:
            log.info(f"Images with the most uncertain detections: {', '.join(ranked_files[:LOGGED_FILE_COUNT])}")

    def _read_stored_labels(self) -> None:
        """Read which images are labeled and with which classes. Raise UserError if new labels would conflict."""
        file_index = FileIndex(self.directory)
        self.yolo_class_names: dict[int, str] = {}
        if self.label_format == "yolo":
            self.yolo_class_names = YoloSettings(file_index, find_settings_file(file_index)).read_class_names()
        if self.yolo_class_names and not self.yolo_class_names.items() >= set(enumerate(self.class_names)):
            raise UserError(
                f"{self.directory} lists other classes than the model's ({', '.join(self.class_names)}), or lists them "
                "in another order. Pass a new directory to --save-labels."
            )
        self.labeled_images: set[str] = set()
        self.stored_class_names: Sequence[str] = ()
        stored = _read_stored_dataset(self.directory, self.label_format)
        if stored is None:
            return
        if self.label_format == "yolo" and not self.yolo_class_names and len(stored.boxes):
            raise UserError(
                f"{stored.get_label_file(stored.boxes.image_indices[0])} has class ids but no class list, so its "
                f"classes may differ from the model's ({', '.join(self.class_names)}). Write their names into "
                f"{self.directory / CLASS_LIST_NAME}, one per line, or pass a new directory to --save-labels."
            )
        self.labeled_images = {file for index, file in enumerate(stored.files.tolist()) if stored.get_label_file(index)}
        self.stored_class_names = stored.class_names

    def _is_labeled(self, relative_path: str) -> bool:
        return relative_path in self.labeled_images or self.image_store.has_label_file(relative_path)

    def _write_ranking(self, new_files: list[Path], was_interrupted: bool) -> list[str]:
        """Rank the new files by uncertainty, together with those that an interrupted write has already labeled."""
        ranking_path = self.directory / RANKING_FILE
        candidates = set(new_files)
        if was_interrupted and self.is_managed:
            candidates.update(Path(os.fsdecode(line)) for line in ranking_path.read_bytes().splitlines())
        ranked_files = [file for file in self.detections_by_file if file in candidates]
        ranked_files.sort(key=self._compute_uncertainty, reverse=True)
        lines = [str(file) for file in ranked_files]
        if lines and self.is_managed:
            _write_file(ranking_path, encode_lines(lines))
        return lines

    def _compute_uncertainty(self, file: Path) -> float:
        """Sum a weight per detection: 1 at its class threshold, and 0 at half of it and halfway from it to 1."""
        detections = self.detections_by_file[file]
        weights = (
            np.interp(score, (threshold / 2, threshold, (1 + threshold) / 2), (0, 1, 0))
            for score, threshold in zip(detections.scores, self.thresholds[detections.labels], strict=True)
        )
        return float(sum(weights))

    def _build_dataset(self, files: list[Path]) -> Dataset:
        """Return the detections of `files` that reach their threshold, as a dataset in the output directory."""
        parts = [self.detections_by_file[file].instances for file in files]
        detections = Instances.concatenate(parts or [Instances.create_empty(0)])
        decimal_count = 0 if self.label_format == "voc" else 2
        boxes = Instances.from_rows(
            len(files),
            detections.image_indices,
            detections.xyxy.round(decimal_count),
            detections.labels,
            scores=detections.scores,
            polygons=None if detections.polygons is None else detections.polygons.astype(np.float64).round(2),
            masks=detections.masks,
        )
        dataset = Dataset(
            root=self.directory,
            format=self.label_format,
            class_names=self.class_names,
            class_ids=tuple(range(1, len(self.class_names) + 1)),
            image_ids=np.arange(len(files)) + len(self.labeled_images) + 1,
            files=np.array([self.relative_paths[file] for file in files], str),
            sizes=np.array([read_header(file).upright_size for file in files], int).reshape(-1, 2),
            boxes=boxes[(boxes.scores >= self.thresholds[boxes.labels]) & has_positive_size(boxes.xyxy)],
        )
        restricted_dataset, _ = annotation_writers.restrict_to_format(dataset, self.label_format)
        return restricted_dataset

    def _write_labels(self, files: list[Path]) -> None:
        """Write the labels of `files`, and copy those images that are outside the directory."""
        dataset = self._build_dataset(files)
        if self.label_format == "coco":
            self._write_coco_file(files, dataset)
            return
        self._write_class_lists(dataset)
        if self.label_format == "voc" and self.is_managed:
            self._write_label_map()
        for mask_path, content in annotation_writers.encode_mask_files(dataset, self.label_format):
            _write_file_if_absent(self.directory / mask_path, content)
        label_files = list(
            annotation_writers.encode_label_files(dataset, self.label_format, MODEL_LABELED_MARK, is_zero_based=True)
        )
        if self.label_format == "yolo":
            mark_yolo_files(self.directory, label_files)
        for file, (label_path, content) in zip(files, label_files, strict=True):
            write_label = partial(_write_file_if_absent, self.directory / label_path, content)
            self.image_store.add_image(file, self.relative_paths[file], write_label)

    def _write_coco_file(self, files: list[Path], dataset: Dataset) -> None:
        """Write a new annotation file after its images. Until then, they are skipped, not read as background."""
        if not files:
            return
        for file in files:
            self.image_store.add_image(file, self.relative_paths[file])
        path = self.directory / coco_writer.ANNOTATION_PATH.format("default")
        counter = count(2)
        while os.path.lexists(path):
            path = self.directory / coco_writer.ANNOTATION_PATH.format(f"default{next(counter)}")
        _write_file(path, coco_writer.encode_coco_file(dataset, "images", MODEL_LABELED_MARK))

    def _write_class_lists(self, dataset: Dataset) -> None:
        """Write classes.txt at the top level, for Label Studio, and beside YOLO label files, for labelImg."""
        directories = {""}
        if self.label_format == "yolo":
            label_paths = (annotation_writers.get_label_path(file, "yolo") for file in dataset.files)
            directories.update(map(get_parent_directory, label_paths))
        content = encode_lines(self.yolo_class_names.values() or self.class_names)
        for directory in sorted(directories):
            _write_file_if_absent(self.directory / directory / CLASS_LIST_NAME, content)

    def _write_label_map(self) -> None:
        """Write CVAT's list of classes. It declares the directory 0-based, unless that may contain 1-based labels."""
        lines = [f"{name}:::" for name in dict.fromkeys([*self.class_names, *self.stored_class_names])]
        if not self.labeled_images or voc.has_zero_origin_comment(FileIndex(self.directory)):
            lines.insert(0, voc.ZERO_ORIGIN_COMMENT)
        _write_file(self.directory / voc.LABEL_MAP, encode_lines(lines))

    def _write_cvat_lists(self) -> None:
        """Write the image list and the settings file that CVAT's import needs, for all labels in the directory."""
        if self.label_format == "voc":
            stems = sorted(get_stem(file.name) for file in self.directory.glob(f"{voc.LABEL_DIRECTORY}/*.xml"))
            _write_file(self.directory / "ImageSets/Main/default.txt", encode_lines(stems))
        elif self.label_format == "yolo":
            # CVAT expects each label file beside the listed image path, and does not open the image.
            image_paths = sorted(f"labels/{file.name}" for file in self.directory.glob("images/*"))
            _write_file(self.directory / "train.txt", encode_lines(image_paths))
            settings = [f"classes = {len(self.class_names)}", "train = train.txt", f"names = {CLASS_LIST_NAME}"]
            _write_file(self.directory / "obj.data", encode_lines(settings))


def _read_stored_dataset(directory: Path, label_format: str) -> Dataset | None:
    """Read the labels in `directory`, if any. Reject another format, since the model's labels could hide the user's."""
    try:
        dataset = read_dataset(directory)
    except AnnotationParseError:
        raise
    except UserError:
        return None
    if dataset.format != label_format:
        raise UserError(
            f"{directory} contains labels in {dataset.format.upper()} format, but --to is {label_format}. "
            "Pass a new directory to --save-labels."
        )
    return dataset


def _write_file_if_absent(path: Path, content: bytes) -> None:
    if not os.path.lexists(path):
        _write_file(path, content)


def _write_file(path: Path, content: bytes) -> None:
    with open_atomic(path) as file:
        file.write(content)
