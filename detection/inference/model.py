"""`Model`: prediction on images, directories and videos."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, SupportsFloat

import numpy as np

from detection.data import Dataset
from detection.data.dataset import SourceId
from detection.data.intensity import Scaling
from detection.inference.detections import Detections, FramePosition, ImageOrigin
from detection.inference.inputs import (
    CapturedImage,
    ImageInput,
    capture_image,
    decode_image,
    get_image_size,
    is_single_image,
    list_directory_images,
)
from detection.inference.predictor import DatasetPredictions, ImageReader, Predictor
from detection.inference.provenance import Provenance
from detection.inference.selection import ClassesInput, DetectionSelector, resolve_classes
from detection.inference.thresholds import Threshold, ThresholdInput, get_class_thresholds, resolve_threshold
from detection.inference.tracking import Tracker, compute_continuation_scores
from detection.inference.video import VideoReader, is_video
from detection.structures.instances import Instances
from detection.utils.errors import UserError
from detection.utils.sorting import build_natural_sort_key

type StreamSource = str | PathLike[str] | Iterable[ImageInput]
type CapturedInput = tuple[CapturedImage | UserError, ImageOrigin]  # an invalid input is replaced by its error
DEFAULT_FRAME_RATE = 30.0  # of a sequence of images, or of a video that states none


@dataclass(eq=False)
class Model:
    """A trained detector that is ready for prediction, as returned by `detection.load`. It can be pickled.

    Attributes:
        class_names: The class names, indexed by label.
        class_ids: The ids of those classes in the training dataset.
        threshold: The default score threshold: the one tuned on the validation partition, or an export's
            `score_threshold`. It is a dict by class name for a --keep-classes model, or if `score_threshold` was.
    """

    class_names: tuple[str, ...]
    class_ids: tuple[SourceId, ...]
    threshold: Threshold
    predictor: Predictor = field(repr=False)
    checkpoint: Provenance = field(repr=False)
    hardware: str  # a description of the device and precision
    rebuild: Callable[[], Model] = field(repr=False)  # holds the weights, so a pickle does not depend on their file
    scaling: Scaling = None  # the intensity scaling of images with more than 8 bits per channel, as in training
    # Results hold their image only weakly. This keeps the latest one, so that a notebook can show it.
    _latest_image: CapturedImage | UserError | None = field(default=None, init=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_model, (self.rebuild, self.threshold)

    def predict(
        self,
        image: ImageInput,
        threshold: ThresholdInput | None = None,
        *,
        classes: ClassesInput | None = None,
        agnostic_nms: bool = False,
    ) -> Detections:
        """Detect the objects in one image.

        Args:
            image: A path, the bytes of an image file, a binary file object, a PIL image, a grayscale, RGB or RGBA
                uint8 array of shape (height, width[, channels]), or a uint8 tensor of shape (channels, height, width).
            threshold: The minimum score to keep: a number, a dict with a number for each class name, or a file
                written by the `threshold` command. The default is the model's `threshold`.
            classes: The names or labels of the classes to keep. The default is all.
            agnostic_nms: Keep only the best of overlapping boxes, even if their classes differ.

        Example:
            detections = model.predict("photo.jpg")
            print(detections.names, detections.scores, detections.boxes)
        """
        selector = self._create_selector(threshold, classes, agnostic_nms)
        captured_input = self._capture_input(image)
        self._latest_image = captured_input[0]
        (detections,) = self._predict_inputs([captured_input], selector, None, live=True)
        return detections

    def stream(
        self,
        source: StreamSource,
        threshold: ThresholdInput | None = None,
        errors: list[str] | None = None,
        *,
        live: bool = False,
        classes: ClassesInput | None = None,
        agnostic_nms: bool | None = None,
        track: bool = False,
        every: int = 1,
        frame_rate: float | None = None,
    ) -> Generator[Detections]:
        """Detect the objects in many images or in a video, in batches, and yield the results in order.

        Args:
            source: A video file, a directory of images, or an iterable of images as for `predict`. A directory is
                read in natural order, with 2.jpg before 10.jpg.
            threshold: The minimum score to keep, as for `predict`. With `track`, it is the score that starts a track.
            errors: If a list is passed, an unreadable image appends a message to it and yields no detections,
                instead of raising `UserError`. A corrupt video appends a message after its last decodable frame.
            live: Yield each result before requesting the next image. This minimizes latency, as for a camera.
            classes: The names or labels of the classes to keep. The default is all.
            agnostic_nms: Keep only the best of overlapping boxes, even if their classes differ. The default is `track`.
            track: Treat the images as consecutive frames, and yield only tracked detections, with `track_ids`.
            every: Process only every Nth frame or image.
            frame_rate: The source's frames per second, for `track`. The default is the video's, or else 30.

        Example:
            for detections in model.stream("clip.mp4", track=True):
                print(detections.frame, detections.track_ids)
        """
        if not isinstance(every, int | np.integer) or every < 1:
            raise UserError(f"every must be an integer of at least 1, not {every!r}.")
        if frame_rate is not None and not (isinstance(frame_rate, SupportsFloat) and 0 < float(frame_rate) < math.inf):
            raise UserError(f"frame_rate must be a positive number of frames per second, not {frame_rate!r}.")
        selector = self._create_selector(threshold, classes, track if agnostic_nms is None else agnostic_nms)
        if track:
            selector = replace(selector, min_scores=compute_continuation_scores(selector.thresholds))
        every = int(every)
        frame_rate = None if frame_rate is None else float(frame_rate)
        frames = _open_source(source)
        if isinstance(frames, VideoReader):
            interval = every / (frame_rate or frames.frame_rate or DEFAULT_FRAME_RATE)
            results = self._predict_video(frames, selector, errors, every, frame_rate, interval)
        else:
            interval = every / (frame_rate or DEFAULT_FRAME_RATE)
            inputs = (
                self._capture_input(image, FramePosition(index * every, round(index * interval, 6), interval))
                if track
                else self._capture_input(image)
                for index, image in enumerate(islice(frames, 0, None, every))
            )
            results = self._predict_inputs(inputs, selector, errors, live)
        return _track_results(results, Tracker(selector.thresholds, interval)) if track else results

    def predict_dataset(self, dataset: Dataset) -> DatasetPredictions:
        """Return the detections, with no score threshold, for a dataset whose images have been checked."""
        return self.predictor.predict_dataset(replace(dataset, scaling=self.scaling))

    def _create_selector(
        self, threshold: ThresholdInput | None, classes: ClassesInput | None, agnostic_nms: bool
    ) -> DetectionSelector:
        threshold = self.threshold if threshold is None else resolve_threshold(threshold, self.class_names)
        thresholds = get_class_thresholds(threshold, self.class_names)
        return DetectionSelector(
            thresholds,
            thresholds,
            resolve_classes(classes, self.class_names),
            self.predictor.nms_iou if agnostic_nms else None,
        )

    def _capture_input(self, image: ImageInput, frame: FramePosition | None = None) -> CapturedInput:
        try:
            captured = capture_image(image, self.scaling)
        except UserError as error:  # reported later, in the order of the images
            return error, ImageOrigin((0, 0), frame=frame)
        size = get_image_size(captured)
        if isinstance(captured, Path):
            return captured, ImageOrigin(size, captured, frame, self.scaling)
        return captured, ImageOrigin(size, None, frame, self.scaling, weakref.ref(captured))

    def _predict_inputs(
        self, inputs: Iterable[CapturedInput], selector: DetectionSelector, errors: list[str] | None, live: bool
    ) -> Generator[Detections]:
        origins: deque[ImageOrigin] = deque()  # of the images that the predictor has read ahead

        def create_reader(captured_input: CapturedInput) -> ImageReader:
            image, origin = captured_input
            origins.append(origin)
            if isinstance(image, UserError):
                return ImageReader.from_error(image)
            min_side = self.predictor.get_min_decode_side(origin.size)
            return ImageReader(origin.size, partial(decode_image, image, self.scaling, min_side))

        for result in self.predictor.stream(map(create_reader, inputs), selector.min_score, live):
            origin = origins.popleft()
            if isinstance(result, UserError):
                if errors is None:
                    raise result
                errors.append(str(result))
                result = Instances.create_empty()
                origin = replace(origin, size=(0, 0))
            yield Detections(selector(result), self.class_names, origin)

    def _predict_video(
        self,
        video: VideoReader,
        selector: DetectionSelector,
        errors: list[str] | None,
        every: int,
        frame_rate: float | None,
        interval: float,
    ) -> Generator[Detections]:
        with closing(video.iter_batches(self.predictor.batch_size, every)) as batches:
            for batch in batches:
                inputs = []
                for number, time, image in batch:
                    position = FramePosition(number, round(number / frame_rate, 6) if frame_rate else time, interval)
                    origin = ImageOrigin(get_image_size(image), video.path, position, reference=weakref.ref(image))
                    inputs.append((image, origin))
                yield from self._predict_inputs(inputs, selector, errors, live=False)
        if video.decode_error:
            if errors is None:
                raise UserError(video.decode_error)
            errors.append(video.decode_error)


def _open_source(source: StreamSource) -> VideoReader | Iterator[ImageInput]:
    hint = "Pass a video file, a directory of images, or an iterable of images."
    if isinstance(source, str | PathLike):
        path = Path(source)
        if not path.exists():
            raise UserError(f"The source {source} is not an existing file or directory. {hint}")
        if path.is_dir():
            return iter(sorted(list_directory_images(path), key=lambda file: build_natural_sort_key(file.as_posix())))
        return VideoReader(path) if is_video(path) else iter([path])
    if is_single_image(source) or not isinstance(source, Iterable):
        raise UserError(
            f"stream cannot take a source of the type {type(source).__name__}. {hint} For one image, use predict."
        )
    return iter(source)


def _track_results(results: Generator[Detections], tracker: Tracker) -> Generator[Detections]:
    with closing(results):
        yield from map(tracker.update, results)


def _restore_model(rebuild: Callable[[], Model], threshold: Threshold) -> Model:
    return replace(rebuild(), threshold=threshold)
