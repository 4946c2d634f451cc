"""The `predict` command: detecting objects in image and video files, and writing the results."""

import math
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import ArrayLike
from tqdm import tqdm

from detection.api.predict_outputs import DrawingWriter, ResultWriter, log_class_counts, open_json_writer
from detection.api.predict_tracks import MotWriter, create_counters, describe_counts, validate_tracking_options
from detection.api.prelabel import PrelabelWriter
from detection.inference.checkpoint_paths import resolve_checkpoint_path
from detection.inference.detections import Detections
from detection.inference.inputs import list_directory_images
from detection.inference.loading import load
from detection.inference.thresholds import Threshold, ThresholdInput, resolve_threshold
from detection.inference.video import VideoReader, is_video
from detection.utils.errors import UserError
from detection.utils.files import write_json
from detection.utils.log import log
from detection.utils.outputs import check_outputs


class PredictionSummary(NamedTuple):
    image_count: int  # including video frames
    detection_count: int
    threshold: Threshold
    errors: list[str]  # one message for each file that could not be fully read or drawn
    counts: list[dict[str, Any]]  # for each tracked video
    prediction_seconds: float  # for decoding, inference and tracking
    total_seconds: float  # also for counting and writing the outputs, but not for loading the model
    hardware: str
    task: str


def predict(
    checkpoint: Path,
    inputs: Sequence[Path],
    *,
    score_threshold: ThresholdInput | None = None,
    classes: Sequence[str] | None = None,
    agnostic_nms: bool | None = None,
    every: int = 1,
    track: bool = False,
    lines: Sequence[ArrayLike] = (),
    zones: Sequence[ArrayLike] = (),
    counts: Path | None = None,
    mot: Path | None = None,
    json: Path | None = None,
    draw: Path | None = None,
    save_labels: Path | None = None,
    to: str | None = None,
    **load_options: Any,
) -> PredictionSummary:
    """Detect objects in `inputs`, which are images, directories of images or videos, and write the requested outputs.

    The keywords are the command's flags. After Ctrl-C, the results so far are written before the exception propagates.
    """
    if every < 1:
        raise UserError(f"--every must be at least 1, not {every}.")
    files = _list_input_files(inputs)
    validate_tracking_options(track, files, {"--line": lines, "--zone": zones, "--counts": counts, "--mot": mot})
    counters = create_counters(files, lines, zones) if track else {}
    input_paths = [resolve_checkpoint_path(checkpoint), *files]
    check_outputs(input_paths, predictions=json, drawings=draw, directory=save_labels, counts=counts)
    mot_writer = MotWriter(mot, files) if mot else None
    for mot_path in mot_writer.paths.values() if mot_writer else ():
        check_outputs(input_paths, predictions=json, counts=counts, tracks=mot_path)
    _validate_label_options(save_labels, to, files)
    model = load(checkpoint, **load_options)
    threshold = model.threshold if score_threshold is None else resolve_threshold(score_threshold, model.class_names)
    label_writer = PrelabelWriter(save_labels, to, model.class_names, threshold) if save_labels and to else None
    # The label writer ranks images by uncertainty, for which it also needs detections below the threshold.
    min_score = label_writer.min_scores if label_writer else threshold

    read_errors: list[str] = []
    drawing_errors: list[str] = []
    stream = partial(
        model.stream, threshold=min_score, errors=read_errors, classes=classes, agnostic_nms=agnostic_nms, track=track
    )
    stream([])  # validates the options and imports the tracker, before any output is opened
    image_count = 0
    detection_count = 0
    writing_seconds = 0.0
    interruption = None
    start_time = time.perf_counter()
    with ExitStack() as exit_stack:
        writers: list[ResultWriter] = []
        if track:  # first, since a drawing shows the counts
            writers.append(lambda file, detections: counters[file].update(detections))
        if json:
            writers.append(exit_stack.enter_context(open_json_writer(json, model)))
        if mot_writer:
            writers.append(exit_stack.enter_context(mot_writer).write_result)
        if draw:
            drawing_writer = DrawingWriter(draw, files, counters, drawing_errors)
            exit_stack.callback(drawing_writer.close_video)
            writers.append(drawing_writer.write_result)
        if not writers and not label_writer:
            writers.append(log_class_counts)
        results = exit_stack.enter_context(closing(_predict_files(files, stream, every, read_errors)))
        try:
            for file, detections in results:
                writing_start_time = time.perf_counter()
                if label_writer:
                    if all(detections.image_size):  # an unreadable image must not be labeled as background
                        label_writer.detections_by_file[file] = detections
                    detections = detections.at_least(label_writer.thresholds)
                for write_result in writers:
                    write_result(file, detections)
                image_count += 1
                detection_count += len(detections)
                writing_seconds += time.perf_counter() - writing_start_time
        except KeyboardInterrupt as error:
            if not image_count:
                raise
            interruption = error  # raised below, once the writers have closed normally and kept their files
        prediction_seconds = time.perf_counter() - start_time - writing_seconds
    if label_writer:
        label_writer.write()
    video_counts = describe_counts(counters)
    if counts:
        write_json(counts, {"videos": video_counts})
    if interruption:
        log.warning(f"Interrupted. The outputs contain the results of the first {image_count:,} images or frames.")
        raise interruption
    return PredictionSummary(
        image_count=image_count,
        detection_count=detection_count,
        threshold=threshold,
        errors=read_errors + drawing_errors,
        counts=video_counts,
        prediction_seconds=prediction_seconds,
        total_seconds=time.perf_counter() - start_time,
        hardware=model.hardware,
        task=model.checkpoint.config.task,
    )


def _list_input_files(inputs: Sequence[Path]) -> list[Path]:
    """Replace each directory by its images, except earlier outputs of --draw, and remove duplicates."""
    hint = "Pass image files, directories of images, or video files."
    files = []
    for path in inputs:
        if not path.exists():
            raise UserError(f"The input {path} does not exist. {hint}")
        files += list_directory_images(path) if path.is_dir() else [path]
    return list(dict.fromkeys(files))


def _validate_label_options(save_labels: Path | None, label_format: str | None, files: list[Path]) -> None:
    if save_labels and not label_format:
        raise UserError(f"--save-labels {save_labels} needs an annotation format. Pass --to coco, voc or yolo.")
    if label_format and not save_labels:
        raise UserError(f"--to {label_format} sets the format for --save-labels. Pass --save-labels DIR as well.")
    videos = [file for file in files if is_video(file)]
    if save_labels and videos:
        raise UserError(f"--save-labels takes only images, but {videos[0]} is a video. Extract its frames first.")


def _predict_files(
    files: list[Path], stream: Callable[..., Generator[Detections]], every: int, errors: list[str]
) -> Generator[tuple[Path, Detections]]:
    """Yield the result of each image and video frame, in order. Append a message to `errors` for each bad video."""
    for is_video_group, group in groupby(files, is_video):
        if not is_video_group:
            image_files = list(group)
            yield from zip(tqdm(image_files, leave=False, unit="image", disable=None), stream(image_files), strict=True)
            continue
        for file in group:
            try:
                frame_count = math.ceil(VideoReader(file).frame_count / every)
                with closing(stream(file, every=every)) as results:
                    for detections in tqdm(results, file.name, frame_count, leave=False, unit="frame", disable=None):
                        yield file, detections
            except UserError as error:
                errors.append(str(error))
