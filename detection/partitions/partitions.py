"""The only source of images for training and evaluation: they are checked, and known leaks are removed."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from detection.data.checks import check_images
from detection.data.dataset import Dataset, DatasetIssue, PartitionIndices, log_issues, summarize_issues
from detection.partitions.duplicates import find_identical_files
from detection.partitions.existing_split import recover_groups
from detection.partitions.fingerprint import TrainingImageHashes, compute_fingerprint
from detection.partitions.groups import compute_group_ids, find_groups, find_leaks
from detection.partitions.manifest import Manifest
from detection.partitions.splitting import choose_split
from detection.utils.errors import UserError
from detection.utils.log import log

# These three are values of `kind` and `action` in the JSON output of `check`.
LEAK_KIND = "copy or group member of a scored image"
LEAK_REMOVED_ACTION = "left out of training"
LEAK_KEPT_ACTION = "kept, as all are: scores say nothing of new images"

REFIT_MONITOR_IMAGE_COUNT = 64  # a refit has no validation data, and reports its progress on these training images
IDENTITY_SAMPLE_COUNT = 100  # training images that are hashed to tell a run's dataset from one with the same names


@dataclass(frozen=True)
class Partitions:
    """The images of a training run or a cross-validation. No training image is in a group with an evaluation image."""

    dataset: Dataset  # the usable images, with the split's partitions and the issues that were found here
    split: Manifest
    group_ids: np.ndarray  # per image of `dataset`
    test_data: Dataset | None = None  # in a run of a cross-validation, whose `dataset` has no test images

    @classmethod
    def from_dataset(
        cls,
        dataset: Dataset,
        split: str | Manifest | None = None,
        *,
        seed: int = 0,
        group_by: str | None = None,
        seen: TrainingImageHashes | None = None,
        labels_corrected: bool = False,
    ) -> Self:
        """Split, check the images, and remove the leaks. Splitting comes first, to match the `split` command's result.

        `split` is a value of --split, or a manifest that is used unchanged. `seen` identifies the training images of
        the starting weights, which are kept out of validation unless `split` is a manifest.
        """
        if not isinstance(split, Manifest):
            seen_mask = seen.match_images(dataset, group_by) if seen else None
            split = choose_split(
                dataset, split, seed, group_by=group_by, seen=seen_mask, labels_corrected=labels_corrected
            )
        log.info(f"Split: {split.describe()}")
        checked_dataset = check_images(replace(dataset, partitions=split.resolve(dataset)))
        group_ids = compute_group_ids(recover_groups(split, dataset, group_by), len(dataset))
        group_ids = group_ids[_find_subset_indices(checked_dataset, dataset)]
        # --group-by none lets the split separate copies, but an evaluation file is still never trained on.
        if "none" in (split.group_by, group_by):
            group_ids = _compute_content_ids(checked_dataset)
        partitions = cls(checked_dataset, split, group_ids)._remove_leaks()
        log_issues(partitions.dataset)
        return partitions

    @classmethod
    def restore(
        cls, dataset: Dataset, split: Manifest, stored_fingerprint: dict[str, str], group_by: str | None = None
    ) -> Self:
        """Rebuild the partitions of an interrupted run. Raise UserError if its data has changed."""
        try:
            split.resolve(dataset)
        except UserError as error:
            raise _make_changed_data_error(str(error)) from error
        partitions = cls.from_dataset(dataset, split, group_by=group_by)
        partitions.require_unchanged(stored_fingerprint)
        return partitions

    def __getitem__(self, name: str) -> Dataset:
        return self.dataset.select_images(self._get_indices(name))

    @cached_property
    def train(self) -> Dataset:
        return self["train"]

    @cached_property
    def val(self) -> Dataset:
        return self["val"]

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        return compute_fingerprint(self.dataset)

    @property
    def folds(self) -> list[str]:
        """The names of the cross-validation folds."""
        return [name for name in self.split.partitions if name.startswith("fold")]

    def get_group_ids(self, name: str) -> np.ndarray:
        """Return the group id of each image of the partition `name`."""
        return self.group_ids[self.dataset.partitions[name]]

    def identify_training_images(
        self, inherited_hashes: TrainingImageHashes | None = None, group_by: str | None = None
    ) -> TrainingImageHashes:
        """Return the hashes that a checkpoint stores: of the training images, and those of the starting weights."""
        held_out = [self._select_held_out_images()]
        if self.test_data is not None:
            held_out.append(self.test_data)
        hashes = TrainingImageHashes.from_dataset(self.train, group_by or self.split.group_by, held_out)
        return hashes.merge(inherited_hashes or TrainingImageHashes(()))

    def list_evaluation_datasets(self) -> list[Dataset]:
        """Return the images of validation and test. In a cross-validation, each image is validated by some run."""
        if self.test_data is None:
            return [self._select_held_out_images()]
        return [self.dataset, self.test_data]

    def require_trainable(self) -> Self:
        """Raise UserError unless train and val both have a usable image with an object. Return `self`."""
        _require_usable_images(self.dataset)
        for name in ("train", "val"):
            if name not in self.dataset.partitions:
                reason = ""
                if name == "train" and self._get_leak_issues():
                    reason = " Every training image is a copy or a group member of a validation or test image."
                raise UserError(
                    f"Training needs usable images in the partition {name}, but {self.dataset.root} has none.{reason} "
                    "Add images, or pass --split milp."
                )
            if not len(getattr(self, name).get_objects()):
                raise UserError(
                    f"The partition {name} of {self.dataset.root} has no labeled objects. "
                    "Label some of its images, or pass --split milp."
                )
        return self

    def require_unchanged(self, stored_fingerprint: dict[str, str]) -> None:
        """Raise UserError, with each difference, unless the fingerprint equals `stored_fingerprint`."""
        changes = [
            f"{key} changed from {stored_fingerprint.get(key)} to {value}"
            for key, value in self.fingerprint.items()
            if value != stored_fingerprint.get(key)
        ]
        if changes:
            leak_summaries = summarize_issues(self._get_leak_issues())
            leak_hint = "".join(f" This version removes leaks: {summary}." for summary in leak_summaries)
            raise _make_changed_data_error(f"{'; '.join(changes)}.{leak_hint}{_describe_changed_reading(self.dataset)}")

    def select_fold(self, name: str) -> Self:
        """Return the partitions of the run that validates on the fold `name`, and trains on all others except test."""
        val_indices = self._get_indices(name)
        train_indices = self._get_non_test_indices()
        train_indices = train_indices[~np.isin(self.group_ids[train_indices], self.group_ids[val_indices])]
        return self._select_run(train_indices, val_indices, is_val_held_out=True)

    def select_refit(self) -> Self:
        """Return the partitions of the final run, on all folds. Its val is a sample of train, for monitoring only."""
        train_indices = self._get_non_test_indices()
        step = math.ceil(len(train_indices) / REFIT_MONITOR_IMAGE_COUNT)
        return self._select_run(train_indices, train_indices[::step], is_val_held_out=False)

    def _select_run(self, train_indices: np.ndarray, val_indices: np.ndarray, is_val_held_out: bool) -> Self:
        test_indices = self.dataset.partitions.get("test", train_indices[:0])
        recorded_partitions = {"train": train_indices, "val": val_indices, "test": test_indices}
        if not is_val_held_out:
            del recorded_partitions["val"]
        split = Manifest.from_indices(
            self.dataset, recorded_partitions, self.group_ids, method=self.split.method, seed=self.split.seed
        )
        image_indices = np.concatenate([train_indices, val_indices])
        partitions = {"train": np.arange(len(train_indices)), "val": np.arange(len(train_indices), len(image_indices))}
        dataset = replace(self.dataset.select_images(image_indices), partitions=partitions)
        return type(self)(dataset, split, self.group_ids[image_indices], self.dataset.select_images(test_indices))

    def _select_held_out_images(self) -> Dataset:
        return self.dataset.select_images(np.flatnonzero(~np.isin(self.dataset.files, self.train.files)))

    def _get_indices(self, name: str) -> np.ndarray:
        if name not in self.dataset.partitions:
            raise UserError(
                f"{self.dataset.root} has no usable image in the partition {name}. Add images, or split it again."
            )
        return self.dataset.partitions[name]

    def _get_non_test_indices(self) -> np.ndarray:
        return np.sort(np.concatenate([indices for name, indices in self.dataset.partitions.items() if name != "test"]))

    def _get_leak_issues(self) -> list[DatasetIssue]:
        return [issue for issue in self.dataset.issues if issue.kind == LEAK_KIND]

    def _remove_leaks(self) -> Self:
        """Return a copy without the images that leak into an evaluation partition, and with an issue for each."""
        dataset = self.dataset
        is_leak, counterparts = find_leaks(dataset.partitions, self.group_ids)
        # Validating on exact copies of all training files is a deliberate overfitting test.
        is_overfitting_test = is_leak.any() and _is_train_fully_duplicated(dataset)
        action = LEAK_KEPT_ACTION if is_overfitting_test else LEAK_REMOVED_ACTION
        file_pairs = zip(dataset.files[is_leak].tolist(), dataset.files[counterparts[is_leak]].tolist(), strict=True)
        dataset = dataset.add_issues(DatasetIssue(LEAK_KIND, file, action, other) for file, other in file_pairs)
        is_kept = ~is_leak | is_overfitting_test
        return replace(self, dataset=dataset.filter_images(is_kept), group_ids=self.group_ids[is_kept])


class EvaluationSplit(NamedTuple):
    """One partition, checked and ready for evaluation."""

    name: str
    dataset: Dataset  # its issues are those of the image check
    image_indices: np.ndarray  # into the whole dataset
    groups: np.ndarray  # a group id per image
    partitions: PartitionIndices  # every partition of the split, as indices into the whole dataset


def select_evaluation_split(
    dataset: Dataset,
    name: str | None = None,
    split: str | Manifest | None = None,
    *,
    seed: int = 0,
    group_by: str | None = None,
    seen: TrainingImageHashes | None = None,
    needs_images: bool = True,
) -> EvaluationSplit:
    """Return the partition `name`, by default the first of test, val and all that exists.

    `split` is a value of --split, a checkpoint's manifest (with its training images as `seen`), or None for the
    dataset's predefined partitions. With `needs_images`, unusable image files are excluded.
    """
    manifest = None
    partitions = dataset.partitions
    if isinstance(split, str):
        manifest = choose_split(dataset, split, seed, group_by=group_by)
        log.info(f"Split: {manifest.describe()}")
        partitions = manifest.resolve(dataset)
    elif split is not None:
        run_partitions = _match_run_partitions(split, dataset, seen)
        if run_partitions:
            manifest = split
            partitions = run_partitions

    choices = partitions | {"all": np.arange(len(dataset))}
    name = name or next(name for name in ("test", "val", "all") if name in choices)
    if name not in choices:
        raise UserError(f"There is no partition {name!r} in {dataset.root}. Choose from {', '.join(choices)}.")
    image_indices = choices[name]
    if not len(image_indices):
        raise UserError(f"The partition {name} of {dataset.root} has no images. Choose another with --partition.")
    subset = replace(dataset.select_images(image_indices), issues=())
    if needs_images:
        checked_subset = check_images(subset)
        log_issues(checked_subset)
        _require_usable_images(checked_subset)
        image_indices = image_indices[_find_subset_indices(checked_subset, subset)]
        subset = checked_subset
    known_groups = recover_groups(manifest, dataset) if manifest else []
    groups = find_groups(dataset, group_by, known_groups=known_groups, image_indices=image_indices.tolist())
    return EvaluationSplit(name, subset, image_indices, groups.ids[image_indices], partitions)


def _match_run_partitions(
    split: Manifest, dataset: Dataset, seen: TrainingImageHashes | None
) -> PartitionIndices | None:
    """Return a run's partitions without the images that `dataset` lacks, or None if the run used another dataset."""
    partitions = split.find_remaining_images(dataset)
    missing_count = sum(map(len, split.partitions.values())) - sum(map(len, partitions.values()))
    message = f"Split: the run's own, {split.describe()}"
    if missing_count:
        train_indices = partitions.get("train", np.zeros(0, int))
        sample = dataset.select_images(train_indices[:: 1 + len(train_indices) // IDENTITY_SAMPLE_COUNT])
        is_same_dataset = seen.match_images(sample).any() if seen else len(sample) > 0
        if not is_same_dataset:
            log.info("Split: the dataset's predefined one, since the run was trained on another dataset.")
            return None
        message += f"\n  {missing_count:,} of its images are no longer in the dataset"
    log.info(message)
    return partitions


def _find_subset_indices(subset: Dataset, dataset: Dataset) -> np.ndarray:
    """Return the index in `dataset` of each image of `subset`, which must be in the same order."""
    if len(subset) == len(dataset):
        return np.arange(len(dataset))
    return np.flatnonzero(np.isin(dataset.files, subset.files))


def _compute_content_ids(dataset: Dataset) -> np.ndarray:
    """Return an id per image that is equal for identical files."""
    return compute_group_ids(find_identical_files(dataset), len(dataset))


def _is_train_fully_duplicated(dataset: Dataset) -> bool:
    """Return whether every training file has an identical file in another partition."""
    is_duplicate, _ = find_leaks(dataset.partitions, _compute_content_ids(dataset))
    return "train" in dataset.partitions and bool(is_duplicate[dataset.partitions["train"]].all())


def _require_usable_images(checked_dataset: Dataset) -> None:
    if len(checked_dataset):
        return
    example = "".join(f" ({issue.file}: {issue.kind})" for issue in checked_dataset.issues[:1])
    raise UserError(
        f"None of the images of {checked_dataset.root} can be used{example}. "
        "Add the image files, or pass the directory that contains both the images and the annotations."
    )


def _describe_changed_reading(dataset: Dataset) -> str:
    """Return a sentence on how earlier releases read `dataset`, or "" if no difference is known."""
    if dataset.format == "voc" and dataset.pixel_origin == 0:
        return (
            " These VOC files are now read differently: pixels count from 0, where earlier releases counted from 1."
            " To resume a run of such a release, pass --format voc-1-based."
        )
    if dataset.count_ignore_regions():
        return (
            " Ignore regions, such as KITTI's DontCare, are now read differently: they cover every class, so a run of"
            " an earlier release needs --init."
        )
    return ""


def _make_changed_data_error(difference: str) -> UserError:
    return UserError(
        f"Cannot resume, since the dataset differs from the interrupted run's: {difference} Either the files have "
        "changed, or a newer release reads them differently (see the changelog). Undo the change, or pass another "
        "--out, with --init to start from this run's weights."
    )
