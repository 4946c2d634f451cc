"""Assigning track ids with the `trackers` package's ByteTrack, configured from a model and a video."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from detection.inference.detections import Detections
from detection.structures.boxes import clip_boxes, has_positive_size
from detection.utils.errors import import_extra

INSTALL_COMMAND = "pip install supervision rich && pip install --no-deps trackers"
CONTINUATION_ODDS_RATIO = 0.25  # a ratio of odds suits thresholds near 0 and near 1 alike
LOST_TRACK_SECONDS = 1.0  # a track without detections ends after this time,
MIN_LOST_TRACK_FRAMES = 3  # or after this many processed frames, if that is longer
CONFIRMATION_SECONDS = 0.1  # a new track gets its id once it has been detected for this long, in at least two frames
ACCELERATION_NOISE = 1.0  # per second; at 10 frames per second, it gives ByteTrack's own process variance
MIN_IOU = 0.2
BUFFER_RATIO_PER_SECOND = 2.0  # boxes are enlarged for matching, in proportion to the time between frames
MAX_BUFFER_RATIO = 0.5
BYTETRACK_REFERENCE_RATE = 30.0  # its lost_track_buffer counts frames at this rate


def compute_continuation_scores(thresholds: np.ndarray) -> np.ndarray:
    """Return the scores from which a detection can continue a track, given the `thresholds` that start one."""
    return CONTINUATION_ODDS_RATIO * thresholds / (1 - (1 - CONTINUATION_ODDS_RATIO) * thresholds)


def count_lost_track_frames(frame_interval: float) -> int:
    """Return the number of consecutive frames without a detection that a track survives."""
    return max(MIN_LOST_TRACK_FRAMES, math.ceil(LOST_TRACK_SECONDS / frame_interval))


class Tracker:
    """Tracks objects of all classes together, so that an object keeps its id when its predicted class changes.

    Args:
        thresholds: The score that starts a track, indexed by label.
        frame_interval: The seconds between two processed frames.
    """

    def __init__(self, thresholds: np.ndarray, frame_interval: float) -> None:
        trackers = import_extra("trackers", "Tracking", INSTALL_COMMAND)
        from detection.inference.box_filter import ScalarBoxFilter

        self.supervision = import_extra("supervision", "Tracking", INSTALL_COMMAND)
        self.thresholds = thresholds
        self.is_first_frame = True
        self.confirmation_frames = max(2, round(CONFIRMATION_SECONDS / frame_interval))
        # ByteTrack has one threshold, so it gets the confidence 1 for a score that reaches its class's, and else 0.
        self.byte_track = trackers.ByteTrackTracker(
            lost_track_buffer=count_lost_track_frames(frame_interval),
            frame_rate=BYTETRACK_REFERENCE_RATE,
            track_activation_threshold=0.5,
            high_conf_det_threshold=0.5,
            minimum_consecutive_frames=self.confirmation_frames,
            minimum_iou_threshold=MIN_IOU,
            state_estimator_class=partial(ScalarBoxFilter, process_variance=(ACCELERATION_NOISE * frame_interval) ** 2),
            iou=trackers.BIoU(min(MAX_BUFFER_RATIO, BUFFER_RATIO_PER_SECOND * frame_interval)),
        )

    def update(self, detections: Detections) -> Detections:
        """Advance one frame, and return the `detections` that belong to a track, with ids and filtered boxes."""
        inputs = self.supervision.Detections(
            xyxy=detections.boxes,
            confidence=(detections.scores >= self.thresholds[detections.labels]).astype(float),
            class_id=np.arange(len(detections)),  # carries the row index, since ByteTrack reorders the rows
        )
        if self.is_first_frame:
            # Objects in the first frame get ids at once, by repeating it with almost no time in between.
            self.is_first_frame = False
            for index in range(self.confirmation_frames):
                outputs = self.byte_track.update(inputs, timestamp=index * 1e-9)
        else:
            outputs = self.byte_track.update(inputs)
        track_ids = np.zeros(len(detections), np.int64)
        track_ids[outputs.class_id] = outputs.tracker_id + 1  # ByteTrack counts from 0, with -1 for no track
        is_tracked = track_ids > 0
        instances = detections.instances[is_tracked]
        track_ids = track_ids[is_tracked]
        box_by_id = {track.tracker_id + 1: track.get_state_bbox() for track in self.byte_track.tracks}
        boxes = np.array([box_by_id[track_id] for track_id in track_ids.tolist()]).reshape(-1, 4)
        boxes = clip_boxes(boxes, detections.image_size)
        boxes = np.where(has_positive_size(boxes)[:, None], boxes, instances.xyxy)
        return replace(detections, instances=replace(instances, xyxy=boxes), track_ids=track_ids)
