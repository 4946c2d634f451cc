"""Frames of videos, which a new split keeps together: whole videos, or contiguous blocks with a gap between them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from detection.data.dataset import Dataset
from detection.data.discovery.file_index import PARTITION_ALIASES, get_parent_directory, get_stem
from detection.partitions.duplicates import get_roboflow_sources
from detection.partitions.thumbnails import is_readable
from detection.utils.errors import format_count

LAST_NUMBER = re.compile(r"(.*?)(\d{1,18})(\D*)")
FRAME_PREFIX = re.compile(r"frame[-_ ]?$", re.IGNORECASE)
MIN_FRAME_COUNT = 4
MAX_DISTANCE_RATIO = 0.5  # of consecutive frames' distance to that of random pairs of images
SAMPLED_PAIR_COUNT = 1000
MAX_WHOLE_VIDEO_RATIO = 1.5  # of a video's length to the smallest partition's
MAX_BLOCK_COUNT = 20
GAP_FRACTION = 1 / 8  # of a block
MAX_GAP = 30  # frames


class Video(NamedTuple):
    image_indices: np.ndarray
    positions: np.ndarray  # each image's rank in time, from 0; augmented copies of a frame share one
    block_count: int = 1

    @property
    def frame_count(self) -> int:
        return int(self.positions.max()) + 1

    def select_images(self, mask: np.ndarray) -> Video:
        """Return the video of those images that `mask`, over the dataset, selects."""
        is_selected = mask[self.image_indices]
        return Video(self.image_indices[is_selected], np.unique(self.positions[is_selected], return_inverse=True)[1])


def find_videos(dataset: Dataset, thumbnails: np.ndarray) -> list[Video]:
    """Return the sequences of numbered files in which consecutive images are far more similar than random pairs.

    Files named frame_NUMBER need no such evidence in a CVAT export, or where the image files are missing.
    """
    readable_mask = is_readable(thumbnails)
    random_distance = 0.0
    if readable_mask.any():
        random_pairs = np.random.default_rng(0).choice(np.flatnonzero(readable_mask), (2, SAMPLED_PAIR_COUNT))
        random_distance = _measure_distance(thumbnails, *random_pairs[:, random_pairs[0] != random_pairs[1]])

    def is_video(prefix: str, video: Video) -> bool:
        frame_indices = video.image_indices[np.unique(video.positions, return_index=True)[1]]
        if len(frame_indices) < MIN_FRAME_COUNT:
            return False
        if FRAME_PREFIX.search(prefix) and (dataset.format == "cvat" or not readable_mask[frame_indices].any()):
            return True
        frame_indices = frame_indices[readable_mask[frame_indices]]
        step = 1 + len(frame_indices) // SAMPLED_PAIR_COUNT
        distance = _measure_distance(thumbnails, frame_indices[:-1:step], frame_indices[1::step])
        return distance < MAX_DISTANCE_RATIO * random_distance

    return [video for prefix, video in _list_sequences(dataset) if is_video(prefix, video)]


def cut_videos(dataset: Dataset, videos: list[Video], image_count: int, min_ratio: float) -> list[Video]:
    """Set `block_count` of each video that is too long for the smallest partition, or has most objects of a class."""
    counts = dataset.build_count_matrix()
    totals = counts.sum(axis=0)
    block_count = min(MAX_BLOCK_COUNT, math.ceil(1 / max(min_ratio, 1 / MAX_BLOCK_COUNT) - 1e-6))
    result = []
    for video in videos:
        is_long = len(video.image_indices) > MAX_WHOLE_VIDEO_RATIO * min_ratio * image_count
        has_class_majority = ((2 * counts[video.image_indices].sum(axis=0) > totals) & (totals > 1)).any()
        video_block_count = min(block_count, video.frame_count) if is_long or has_class_majority else 1
        result.append(video._replace(block_count=video_block_count))
    return result


def assign_block_ids(videos: list[Video], group_ids: np.ndarray) -> np.ndarray:
    """Return an id per image: its block if it or a member of its group is a frame, and else its group id.

    Copies do not join two blocks, since the empty frames of a fixed camera would join them all. They are leaks.
    """
    block_ids = np.full(len(group_ids), -1)
    next_id = group_ids.max(initial=0) + 1
    for video in videos:
        block_ids[video.image_indices] = next_id + video.positions * video.block_count // video.frame_count
        next_id += video.block_count
    is_frame = block_ids >= 0
    id_by_group = np.arange(next_id)
    id_by_group[group_ids[is_frame]] = block_ids[is_frame]
    return np.where(is_frame, block_ids, id_by_group[group_ids])


def find_gaps(videos: list[Video], priorities: np.ndarray) -> np.ndarray:
    """Return a mask of the frames that are close in time to a frame whose partition has a higher priority."""
    from scipy.ndimage import maximum_filter1d

    is_gap = np.zeros(len(priorities), bool)
    for video in videos:
        gap = min(MAX_GAP, math.ceil(GAP_FRACTION * video.frame_count / video.block_count))
        frame_priorities = np.zeros(video.frame_count, int)
        np.maximum.at(frame_priorities, video.positions, priorities[video.image_indices])
        nearby_priorities = maximum_filter1d(frame_priorities, 2 * gap + 1)
        is_gap[video.image_indices] = priorities[video.image_indices] < nearby_priorities[video.positions]
    # A partition of a few frames must not disappear into a gap.
    return is_gap & np.isin(priorities, priorities[~is_gap])


def describe_videos(dataset: Dataset, videos: list[Video], is_gap: np.ndarray) -> list[str]:
    if not videos:
        return []
    frame_count = sum(len(video.image_indices) for video in videos)
    whole_count = sum(video.block_count == 1 for video in videos)
    return [
        f"{frame_count:,} images are frames of {format_count(len(videos), 'video')} "
        f"(first: {dataset.files[videos[0].image_indices[0]]}): {whole_count:,} kept whole, "
        f"{len(videos) - whole_count:,} cut into contiguous blocks, {is_gap.sum():,} frames left out as gaps"
    ]


def _list_sequences(dataset: Dataset) -> Iterator[tuple[str, Video]]:
    """Yield the files whose paths differ only in the last number of their name, with the text before that number."""
    sequences = defaultdict(list)
    for image_index, (file, source) in enumerate(
        zip(dataset.files.tolist(), get_roboflow_sources(dataset), strict=True)
    ):
        match = LAST_NUMBER.fullmatch(source or get_stem(file))
        if match:
            sequences[get_parent_directory(file), match[1], match[3]].append((image_index, int(match[2])))
    # A predefined split may have spread one video over train/ and val/. Two videos would repeat frame numbers.
    pooled = defaultdict(list)
    for (directory, prefix, suffix), rows in sequences.items():
        parts = tuple(part for part in directory.split("/") if part.lower() not in PARTITION_ALIASES)
        pooled[parts, prefix, suffix].append(np.array(rows))
    for (_, prefix, _), sequence_tables in pooled.items():
        numbers = np.concatenate([np.unique(table[:, 1]) for table in sequence_tables])
        is_one_sequence = len(np.unique(numbers)) == len(numbers)
        for table in [np.concatenate(sequence_tables)] if is_one_sequence else sequence_tables:
            yield prefix, Video(table[:, 0], np.unique(table[:, 1], return_inverse=True)[1])


def _measure_distance(thumbnails: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    """Return the median distance of pairs of thumbnails, whatever their brightness and contrast."""
    if not len(first):
        return math.inf
    pixels = thumbnails["pixels"][np.stack([first, second])].reshape(2, len(first), -1).astype(np.float32)
    pixels -= pixels.mean(axis=2, keepdims=True)
    pixels /= np.linalg.norm(pixels, axis=2, keepdims=True) + 1
    return float(np.median(np.linalg.norm(pixels[0] - pixels[1], axis=1)))
