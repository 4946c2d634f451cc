"""Building training batches. Each is a pure function of the seed, its index and the run's progress."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from detection.config import Config
from detection.config.options import STRIDE
from detection.data import Dataset
from detection.inference.predictor import limit_opencv_threads
from detection.models.detector import Batch
from detection.models.planning import get_training_objects
from detection.structures.boxes import clip_boxes
from detection.structures.instances import Instances
from detection.training.sampler import ImageSampler, compute_balancing_weights
from detection.transforms.affine import PAD_COLOR
from detection.transforms.augment import AugmentationInput, Sample, augment_sample
from detection.transforms.geometry import ResizePolicy
from detection.utils import distributed
from detection.utils.errors import UserError

Transform = Callable[[np.ndarray, np.ndarray, np.ndarray, np.random.Generator], tuple[Any, Any, Any]]
LoadedBatch = tuple[Batch, list[str]]  # with the paths of undecodable images, which are replaced by BLANK_IMAGE
DecodedImages = dict[int, np.ndarray | None]  # by image index; None if decoding failed

BLANK_IMAGE = np.full((32, 32, 3), PAD_COLOR, np.uint8)
ORDER_STREAM, SAMPLE_STREAM, SCALE_STREAM, TRANSFORM_STREAM = range(4)  # independent random streams
MOSAIC_ZOOM = 0.7
FULL_SIZE_PROGRESS = 0.75  # where progressive resizing reaches the full size
MAX_PROGRESSIVE_SIZES = 4  # with two target capacities, a run compiles or captures at most eight step shapes
CAPACITY_MULTIPLE = 8
CACHE_BYTES = 2 * 2**30  # of decoded images
MIN_CACHED_AREA_RATIO = 4  # without workers, an image is cached only if it has this many times a sample's pixels
MAX_DATASET_CACHE_RATIO = 4  # a dataset larger than this multiple of CACHE_BYTES would have too few cache hits


class TrainingBatches:
    """Load this rank's part of any batch of the run.

    A sample is identified by a pass over the images and a position in that pass. It does not depend on the batch size
    or on the number of workers or ranks, so a resumed run has no loader state to restore.
    """

    def __init__(self, dataset: Dataset, config: Config, transform: Transform | None = None) -> None:
        self.dataset = dataset
        self.config = config
        self.transform = transform
        self.resize_policy = ResizePolicy.from_config(config)
        self.objects, self.normalized_boxes = get_training_objects(dataset)
        self.class_weights = np.bincount(self.objects.labels, minlength=len(dataset.class_names)).clip(1) ** -0.5
        self.batch_size = min(config.batch_size, len(dataset) // config.accumulate)
        world_size = distributed.get_world_size()
        if self.batch_size < world_size:
            raise UserError(
                f"The batch size is {self.batch_size} (-b {config.batch_size}, --accumulate {config.accumulate}, "
                f"{len(dataset):,} training images), but it must be at least the number of ranks, {world_size}. "
                "Raise -b, or lower --accumulate."
            )
        self.rank_slice = slice(distributed.get_rank(), None, world_size)
        # A pass has only whole optimizer steps. The images that are left over differ from pass to pass.
        self.batches_per_pass = len(dataset) // (self.batch_size * config.accumulate) * config.accumulate
        self.batches_per_epoch = self.batches_per_pass * config.epoch_repeats
        has_objects = self.objects.counts_per_image > 0
        weights = compute_balancing_weights(self.objects, config.balance_classes) if config.balance_classes else None
        self.sampler = ImageSampler(has_objects, config.max_background, [config.seed, ORDER_STREAM], weights)
        self.target_capacities = self._compute_target_capacities()
        self.image_cache: dict[int, np.ndarray] = {}
        self.cached_bytes = 0
        self.caches_small_images = False

    def fill_cache(self, thread_count: int) -> None:
        """Decode as many images as fit in the cache, so that workers forked afterwards share them."""
        sizes = self.dataset.sizes if self.transform else self.resize_policy.get_scaled_sizes(self.dataset.sizes)
        if self.config.multi_scale or 3 * sizes.prod(1).sum() > MAX_DATASET_CACHE_RATIO * CACHE_BYTES:
            return
        self.caches_small_images = True
        with limit_opencv_threads(), ThreadPoolExecutor(thread_count) as executor:
            images = executor.map(lambda image_index: self._load_image(image_index, 1), range(len(self.dataset)))
            for image_index, image in enumerate(images):
                if image is not None and image_index not in self.image_cache:  # the cache is full
                    executor.shutdown(cancel_futures=True)
                    break

    def load_batch(self, batch_index: int, progress: float = 1.0, thread_count: int | None = None) -> LoadedBatch:
        """Load this rank's samples of a batch. `batch_index` counts from the start of the run."""
        pass_index, positions = self.get_positions(batch_index)
        scale = self._sample_scale(batch_index, progress)
        crops_per_image = self.config.crops_per_image

        def load_crops(crop_positions: list[int]) -> tuple[list[Sample], list[int]]:
            decoded: DecodedImages = {}
            samples = [self.load_sample(pass_index, position, scale, progress, decoded) for position in crop_positions]
            return samples, [image_index for image_index, image in decoded.items() if image is None]

        positions_by_image = [list(group) for _, group in groupby(positions, lambda index: index // crops_per_image)]
        results = self._map_in_threads(load_crops, positions_by_image, thread_count or torch.get_num_threads())
        undecodable_indices = {image_index for _, image_indices in results for image_index in image_indices}
        undecodable_paths = sorted({str(self.dataset.get_image_path(index)) for index in undecodable_indices})
        if len(undecodable_paths) > max(2, len(positions) // crops_per_image // 2):
            raise UserError(
                f"{len(undecodable_paths)} images of one batch cannot be read, including {undecodable_paths[0]}. "
                "Check that the dataset directory is still accessible."
            )
        images, boxes, labels, *shapes = zip(*(sample for samples, _ in results for sample in samples), strict=True)
        targets = pad_targets(boxes, labels, self.target_capacities, *shapes)
        return Batch(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2), *targets), undecodable_paths

    def load_sample(
        self, pass_index: int, position: int, scale: float, progress: float, decoded: DecodedImages
    ) -> Sample:
        """Build one augmented sample at `scale` times the full size. Its source images are memoized in `decoded`."""
        config = self.config
        rng = self.create_sample_rng(pass_index, position)
        image_indices = [self.get_image_index(pass_index, position)]
        is_mosaic = rng.random() < config.mosaic and progress <= config.mosaic_until
        if is_mosaic and config.crops_per_image > 1:
            image_indices *= 4
        elif is_mosaic:
            image_indices += self.sampler.draw_images(pass_index, 3, rng)
        for image_index in set(image_indices) - decoded.keys():
            decoded[image_index] = self._load_image(image_index, scale)

        # Crops of tiled images keep their scale, at which the objects are only just large enough.
        zoom = scale * MOSAIC_ZOOM if is_mosaic and not config.min_scale else scale
        transform_rng = self._create_rng(TRANSFORM_STREAM, pass_index, position) if self.transform else rng
        inputs = [self._build_input(index, decoded[index], zoom, transform_rng) for index in image_indices]
        width, height = (STRIDE * max(2, round(side * scale / STRIDE)) for side in config.sample_size)
        return augment_sample(inputs, (width, height), config, rng)

    def get_positions(self, batch_index: int) -> tuple[int, range]:
        """Return the index of the pass that contains the batch, and this rank's positions in that pass."""
        pass_index, index_in_pass = divmod(batch_index, self.batches_per_pass)
        first_position = index_in_pass * self.batch_size
        return pass_index, range(first_position, first_position + self.batch_size)[self.rank_slice]

    def get_image_index(self, pass_index: int, position: int) -> int:
        return self.sampler.get_order(pass_index)[position // self.config.crops_per_image]

    def create_sample_rng(self, pass_index: int, position: int) -> np.random.Generator:
        return self._create_rng(SAMPLE_STREAM, pass_index, position)

    def get_targets(self, image_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return an image's normalized xyxy boxes and their labels."""
        rows = self.objects.get_image_slice(image_index)
        return self.normalized_boxes[rows], self.objects.labels[rows]

    def _sample_scale(self, batch_index: int, progress: float) -> float:
        """Return a batch's size relative to the full sample size, by progressive resizing and multi-scale jitter."""
        full_side = max(self.config.sample_size)
        max_jitter = round(self.config.multi_scale * full_side / STRIDE)
        jitter = int(self._create_rng(SCALE_STREAM, batch_index).integers(-max_jitter, max_jitter + 1))
        side = compute_progressive_side(full_side, self.config.start_scale, progress) + STRIDE * jitter
        return max(2 * STRIDE, side) / full_side

    def _compute_target_capacities(self) -> tuple[int, int]:
        """Return the object counts that targets are padded to: one that most batches fit, and one that all do."""
        counts = self.objects.counts_per_image
        scaled_areas = self.resize_policy.get_scaled_sizes(self.dataset.sizes).prod(1)
        visible_fractions = np.minimum(1, 2 * np.prod(self.config.sample_size) / scaled_areas)
        bounds = np.array([(counts * visible_fractions).max(), counts.max() * (4 if self.config.mosaic else 1)])
        typical, largest = CAPACITY_MULTIPLE * np.ceil(bounds.clip(min=1) / CAPACITY_MULTIPLE).astype(int)
        return int(typical), int(largest)

    def _build_input(
        self, image_index: int, image: np.ndarray | None, zoom: float, rng: np.random.Generator
    ) -> AugmentationInput:
        """Apply the user's transform to a decoded image, and compute the size at which it is rendered."""
        size = tuple(self.dataset.sizes[image_index].tolist())
        boxes, labels = self.get_targets(image_index)
        if image is None:
            image = BLANK_IMAGE
            boxes = boxes[:0]
            labels = labels[:0]
        elif self.transform:
            decoded_size = image.shape[1::-1]
            image, boxes, labels = self._apply_transform(self.transform, (image, boxes, labels), rng, image_index)
            size = tuple(np.ceil(np.divide(image.shape[1::-1], decoded_size) * size).astype(int).tolist())
        rendered_size = zoom * np.array(self.resize_policy.get_scaled_size(size))
        shapes = self._get_shapes(image_index, len(labels))
        return AugmentationInput(image, boxes, labels, rendered_size, self.class_weights[labels], shapes)

    def _get_shapes(self, image_index: int, object_count: int) -> Instances | None:
        """Return an image's first `object_count` objects in normalized coordinates, if they have polygons or masks."""
        if self.objects.task == "box":
            return None
        objects = self.objects.select_images(np.array([image_index]))[:object_count]
        size = self.dataset.sizes[image_index]
        return objects.replace_boxes(clip_boxes(objects.xyxy, size)).rescale(1 / size)

    def _load_image(self, image_index: int, scale: float) -> np.ndarray | None:
        """Decode an image or take it from the cache. Return None if it is corrupt, which must not end the run."""
        if image_index in self.image_cache:
            return self.image_cache[image_index]
        size = tuple(self.dataset.sizes[image_index].tolist())
        has_fixed_scale = not self.config.multi_scale  # then one decoded resolution serves every sample
        min_side = round(self.resize_policy.get_min_decode_side(size) * (1 if has_fixed_scale else scale))
        try:
            image = self.dataset.load_image(image_index, None if self.transform else max(1, min_side))
        except UserError:
            return None
        is_large = size[0] * size[1] >= MIN_CACHED_AREA_RATIO * np.prod(self.config.sample_size)
        should_cache = has_fixed_scale and (self.caches_small_images or is_large) and not get_worker_info()
        if should_cache and self.cached_bytes + image.nbytes <= CACHE_BYTES:
            self.image_cache[image_index] = image
            self.cached_bytes += image.nbytes
        return image

    def _apply_transform(
        self, transform: Transform, sample: Sample, rng: np.random.Generator, image_index: int
    ) -> Sample:
        """Call the user's transform with boxes in pixels, and validate its result. `sample` has normalized boxes."""
        image, boxes, labels = sample
        result = transform(image.copy(), boxes * (image.shape[1::-1] * 2), labels.copy(), rng)
        try:
            image, boxes, labels = map(np.asarray, result)
            boxes = boxes.astype(float).reshape(-1, 4)
            labels = labels.astype(int).reshape(-1)
            is_rgb_image = image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size
            has_valid_labels = ((labels >= 0) & (labels < len(self.class_weights))).all()
            if not is_rgb_image or len(boxes) != len(labels) or not has_valid_labels:
                raise ValueError(
                    f"a {image.dtype} array of shape {image.shape}, {len(boxes)} boxes, labels {labels[:10]}"
                )
        except (TypeError, ValueError) as error:
            raise UserError(
                "transform must return an RGB uint8 image (height × width × 3), its xyxy boxes, and one class index "
                f"per box. Its result for {self.dataset.get_image_path(image_index)} is invalid: {error}."
            ) from error
        boxes = (boxes / (image.shape[1::-1] * 2)).clip(0, 1)
        if self.objects.task != "box" and not (
            boxes.shape == sample[1].shape and np.allclose(boxes, sample[1], 0, 1e-4)
        ):
            raise UserError(
                f"transform moved or removed boxes of {self.dataset.get_image_path(image_index)}, which the shapes of "
                f"task={self.objects.task!r} cannot follow. Change only the pixel values, and return the same boxes."
            )
        has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
        return np.ascontiguousarray(image), boxes[has_area], labels[has_area]

    def _map_in_threads[Item, Result](
        self, function: Callable[[Item], Result], items: list[Item], thread_count: int
    ) -> list[Result]:
        """Map in a thread pool, which is effective since OpenCV releases the GIL. A loader worker maps sequentially."""
        with limit_opencv_threads():
            if get_worker_info() or self.transform or thread_count == 1:  # a transform may not be thread-safe
                return list(map(function, items))
            with ThreadPoolExecutor(thread_count) as executor:
                return list(executor.map(function, items))

    def _create_rng(self, *stream_key: int) -> np.random.Generator:
        return np.random.default_rng([self.config.seed, *stream_key])


def compute_progressive_side(full_side: int, start_scale: float, progress: float) -> int:
    """Return the longer side of a sample, which grows from `start_scale` of `full_side` in a few stages."""
    full_cells = full_side / STRIDE
    cells = full_cells * (start_scale + (1 - start_scale) * min(1, progress / FULL_SIZE_PROGRESS))
    stages = np.linspace(round(full_cells * start_scale), full_cells, MAX_PROGRESSIVE_SIZES).round()
    return STRIDE * int(stages[np.abs(stages - cells).argmin()])


def pad_targets(
    boxes: Sequence[np.ndarray],
    labels: Sequence[np.ndarray],
    capacities: Sequence[int] = (),
    shapes: Sequence[np.ndarray] = (),
) -> tuple[Tensor, ...]:
    """Pad the targets to the first of `capacities` that holds them. Only a user's transform can exceed them all."""
    object_count = max(1, *map(len, labels))
    capacity = next((capacity for capacity in capacities if capacity >= object_count), object_count)

    def pad_column(arrays: Sequence[np.ndarray], fill_value: np.generic) -> Tensor:
        padded = np.full((len(arrays), capacity, *arrays[0].shape[1:]), fill_value)
        for row, array in zip(padded, arrays, strict=True):
            row[: len(array)] = array
        return torch.from_numpy(padded)

    targets = pad_column(boxes, np.float32(0)), pad_column(labels, np.int64(-1))
    return (*targets, pad_column(shapes, shapes[0].dtype.type(0))) if shapes else targets
