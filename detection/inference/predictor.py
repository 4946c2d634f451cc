"""The pipeline from images to detections that validation, `evaluate` and `predict` share. It does not import torch."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import cv2
import numpy as np
from tqdm import tqdm

from detection.data import Dataset
from detection.data.images import Size
from detection.inference.scale_search import ScaleSearch
from detection.inference.tiles import merge_tile_detections
from detection.structures.boxes import clip_boxes, compute_box_area, select_top_k
from detection.structures.instances import Instances
from detection.transforms.affine import AffineTransform
from detection.transforms.geometry import InputBatch, ResizePolicy, extract_crops
from detection.utils import distributed
from detection.utils.errors import UserError
from detection.utils.log import log

MAX_BATCH_SIZE = 16
BATCH_PIXELS = 16 * 512 * 512  # the default limit on the input pixels of one batch
BATCHES_PER_CHUNK = 4  # a chunk is the set of batches that are decoded together
READ_AHEAD_BYTES = 2**28  # a batch or a chunk ends once its decoded images reach this size
PLACEHOLDER_SIZE = (1, 1)  # of an unreadable image

# Takes a batch and a score threshold. Returns each input's detections in its pixels.
Network = Callable[[InputBatch, float], list[Instances]]


class ImageReader(NamedTuple):
    """An image that is not yet decoded."""

    size: Size  # the original size, to which the detections refer
    read: Callable[[], np.ndarray]  # returns the image at any resolution, or raises UserError

    @classmethod
    def from_error(cls, error: UserError) -> ImageReader:
        def raise_error() -> np.ndarray:
            raise error

        return cls(PLACEHOLDER_SIZE, raise_error)


class PreprocessedImage(NamedTuple):
    """An image that has been decoded, resized and cut into network inputs."""

    size: Size
    transforms_by_scale: list[list[AffineTransform]]
    crops: list[np.ndarray]  # one per transform, over all scales
    error: UserError | None = None


class DatasetPredictions(NamedTuple):
    boxes: Instances
    unreadable: list[str]  # the files that could not be decoded, whose objects count as false negatives


@dataclass(frozen=True)
class Predictor:
    """Decodes, resizes, tiles and batches images for `network`, and maps its detections back to the images."""

    network: Network
    geometry: ResizePolicy
    nms_iou: float
    thread_count: int = 1  # for decoding and resizing
    prefetch: bool = False  # decode while the network runs; off on a CPU, where it would stall the network's threads
    batch_pixels: int = BATCH_PIXELS
    scale_search: ScaleSearch | None = None

    @property
    def batch_size(self) -> int:
        width, height = self.geometry.size
        return max(1, min(MAX_BATCH_SIZE, self.batch_pixels // (width * height)))

    def stream(
        self, readers: Iterable[ImageReader], threshold: float = 0.0, live: bool = False
    ) -> Iterator[Instances | UserError]:
        """Yield each image's detections in its original pixels by descending score, or the error from reading it.

        Detections that score below `threshold` may be omitted. With `live`, no image is read ahead.
        """
        batches = map(self._preprocess_as_batch, readers) if live else self._iter_preprocessed_batches(readers)
        # Unlike a loop variable, map holds no reference to a batch's images while the next batch is decoded.
        for results in map(partial(self._predict_batch, threshold=threshold), batches):
            yield from results

    def predict_dataset(self, dataset: Dataset, should_stop: Callable[[], bool] = bool) -> DatasetPredictions:
        """Predict this rank's images, and return the detections of all ranks.

        `should_stop` is polled after each image. Once it has returned True, the result is incomplete.
        """
        parts = [Instances.create_empty(image_count=0)]
        predicted_indices = []
        errors = []
        rank_indices = self.get_rank_images(dataset)
        results = self.stream(self.iter_readers(dataset, rank_indices))
        disable = None if distributed.is_main_process() else True
        with tqdm(rank_indices, "predicting", leave=False, unit="image", disable=disable) as progress_bar:
            for image_index, result in zip(progress_bar, results, strict=True):
                if isinstance(result, UserError):
                    errors.append((image_index, str(result)))
                else:
                    parts.append(result)
                    predicted_indices.append(image_index)
                if should_stop():
                    break

        gathered = distributed.all_gather((Instances.concatenate(parts), predicted_indices, errors))
        detections_by_rank, indices_by_rank, errors_by_rank = zip(*gathered, strict=True)
        unreadable_files = []
        for image_index, message in sorted(chain.from_iterable(errors_by_rank)):
            log.warning(f"{message} The objects in this image count as false negatives.")
            unreadable_files.append(str(dataset.files[image_index]))
        detections = Instances.concatenate(detections_by_rank)
        dataset_indices = np.fromiter(chain.from_iterable(indices_by_rank), np.int64)
        detections = detections.regroup(len(dataset), dataset_indices[detections.image_indices])
        return DatasetPredictions(detections, unreadable_files)

    def iter_readers(self, dataset: Dataset, image_indices: Iterable[int]) -> Iterator[ImageReader]:
        for image_index in image_indices:
            size = tuple(dataset.sizes[image_index].tolist())
            yield ImageReader(size, partial(dataset.load_image, image_index, self.get_min_decode_side(size)))

    def get_rank_images(self, dataset: Dataset) -> list[int]:
        """Return this rank's image indices. Whole batches are sharded, so batches do not depend on the world size."""
        image_indices = range(len(dataset))
        batch_starts = distributed.get_rank_shard(image_indices[:: self.batch_size])
        return [index for start in batch_starts for index in image_indices[start : start + self.batch_size]]

    def get_min_decode_side(self, image_size: Size) -> int:
        """Return the shorter side to which an image may be reduced while it is decoded."""
        return max(policy.get_min_decode_side(image_size) for policy in self._list_policies(image_size))

    def _list_policies(self, image_size: Size) -> list[ResizePolicy]:
        """Return one resize policy for each scale at which an image is predicted."""
        if self.scale_search:
            return self.scale_search.list_policies(self.geometry, image_size)
        return [self.geometry]

    def _estimate_bytes(self, image_size: Size) -> int:
        """Return the size of the largest array that preprocessing an image allocates."""
        sizes = [image_size, *(policy.get_scaled_size(image_size) for policy in self._list_policies(image_size))]
        return 3 * max(width * height for width, height in sizes)

    def _group_readers(self, readers: Iterable[ImageReader]) -> Iterator[list[ImageReader]]:
        """Yield batches that end at each multiple of `batch_size`, and earlier on reaching READ_AHEAD_BYTES."""
        batch = []
        byte_count = 0
        for image_count, reader in enumerate(readers, 1):
            batch.append(reader)
            byte_count += self._estimate_bytes(reader.size)
            if image_count % self.batch_size == 0 or byte_count >= READ_AHEAD_BYTES:
                yield batch
                batch = []
                byte_count = 0
        if batch:
            yield batch

    def _iter_preprocessed_batches(self, readers: Iterable[ImageReader]) -> Iterator[list[PreprocessedImage]]:
        """Yield batches that a thread pool preprocesses a chunk at a time: with `prefetch`, one chunk ahead."""
        batches = self._group_readers(readers)
        pending: deque[list[Future[PreprocessedImage]]] = deque()

        def submit_chunk() -> bool:
            """Submit the next chunk, and return whether the one after it may be decoded while it is in use."""
            byte_counts = []
            with limit_opencv_threads():
                for batch in islice(batches, BATCHES_PER_CHUNK):
                    pending.append([pool.submit(self._preprocess_image, reader) for reader in batch])
                    byte_counts += [self._estimate_bytes(reader.size) for reader in batch]
                    if sum(byte_counts) >= READ_AHEAD_BYTES:
                        break
                if not self.prefetch:
                    wait(list(chain.from_iterable(pending)))
            return self.prefetch and max(byte_counts, default=0) < READ_AHEAD_BYTES

        with ThreadPoolExecutor(self.thread_count) as pool:
            may_prefetch = submit_chunk()
            while pending:
                batch_count = len(pending)
                if may_prefetch:
                    may_prefetch = submit_chunk()
                for _ in range(batch_count):
                    yield [future.result() for future in pending.popleft()]
                if not pending:
                    may_prefetch = submit_chunk()

    def _preprocess_as_batch(self, reader: ImageReader) -> list[PreprocessedImage]:
        """Preprocess one image in the calling thread, as a batch of its own."""
        with limit_opencv_threads():
            return [self._preprocess_image(reader)]

    def _preprocess_image(self, reader: ImageReader) -> PreprocessedImage:
        """Decode, resize and tile an image. An unreadable one becomes a blank input, so the batches do not shift."""
        try:
            image = reader.read()
        except UserError as error:
            transforms = self.geometry.list_transforms(PLACEHOLDER_SIZE)[:1]
            return PreprocessedImage(PLACEHOLDER_SIZE, [transforms], [np.zeros((0, 0, 3), np.uint8)], error)
        transforms_by_scale = [policy.list_transforms(reader.size) for policy in self._list_policies(reader.size)]
        crops = extract_crops(image, reader.size, list(chain.from_iterable(transforms_by_scale)))
        return PreprocessedImage(reader.size, transforms_by_scale, crops)

    def _predict_batch(self, images: list[PreprocessedImage], threshold: float) -> list[Instances | UserError]:
        crops = [crop for image in images for crop in image.crops]
        # When tiles are merged, a box below the threshold can suppress one above it, so none may be dropped early.
        is_tiled = len(crops) > len(images)
        outputs = self._run_network(crops, 0.0 if is_tiled else threshold)
        results: list[Instances | UserError] = []
        for image in images:
            detections_by_scale = [
                self._postprocess_outputs(list(islice(outputs, len(transforms))), transforms, image.size)
                for transforms in image.transforms_by_scale
            ]
            if image.error:
                results.append(image.error)
            elif self.scale_search:
                results.append(self.scale_search.select_detections(detections_by_scale))
            else:
                results.append(detections_by_scale[0])
        return results

    def _run_network(self, crops: list[np.ndarray], threshold: float) -> Iterator[Instances]:
        """Yield each crop's detections, passing at most `batch_size` crops to the network at once."""
        for start in range(0, len(crops), self.batch_size):
            yield from self.network(self.geometry.collate_crops(crops[start : start + self.batch_size]), threshold)

    def _postprocess_outputs(
        self, outputs: list[Instances], transforms: list[AffineTransform], image_size: Size
    ) -> Instances:
        """Map the network's outputs for one image at one scale to the image, merge its tiles, and sort by score."""
        parts = [
            _map_to_image(output, transform, image_size) for output, transform in zip(outputs, transforms, strict=True)
        ]
        detections = parts[0]
        if len(parts) > 1:
            detections = merge_tile_detections(parts, transforms, image_size, self.geometry.tile_overlap, self.nms_iou)
        return _rasterize_masks(detections[select_top_k(detections.scores)], image_size)


def _map_to_image(detections: Instances, transform: AffineTransform, image_size: Size) -> Instances:
    """Map detections from a network input to the original image, in float64. Drop those outside the image."""
    xyxy = clip_boxes(transform.invert_boxes(detections.xyxy), image_size)
    if detections.task != "box":
        detections = detections.rescale(1 / transform.scale, -transform.translation / transform.scale)
    area = compute_box_area(xyxy)
    is_visible = area > 0
    if detections.polygons is not None:
        area = detections.area
    detections = replace(detections, xyxy=xyxy, area=area, scores=detections.scores.astype(np.float64))
    return detections if is_visible.all() else detections[is_visible]


def _rasterize_masks(detections: Instances, image_size: Size) -> Instances:
    """Encode any masks at the image's resolution, and drop the detections whose mask is empty."""
    if detections.masks is None:
        return detections
    detections = detections.encode_masks([image_size])
    area = detections.compute_area()
    return replace(detections, area=area)[area > 0]


@contextmanager
def limit_opencv_threads() -> Generator[None]:
    """Run OpenCV single-threaded. Images are processed in parallel, and its idle threads would busy-wait."""
    previous_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(previous_count)
