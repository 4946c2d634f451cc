"""Pairing the frame numbers of a CVAT video task with the image files that were extracted from its video."""

import mimetypes
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from detection.data.discovery.file_index import FileIndex, get_stem, is_inside
from detection.utils.errors import UserError

NUMBERED_STEM = re.compile(r"(.*?)([0-9]{1,9})")
CVAT_PREFIX = "frame_"


def match_frame_files(file_index: FileIndex, path: Path, frames: Collection[int]) -> dict[int, str]:
    """Return the stem of the image file for each of `frames` that has one. `path` is the task's XML file.

    CVAT counts frames from 0, and FFmpeg counts its output files from 1 by default.
    """
    directory = path.parent.relative_to(file_index.root).as_posix().removeprefix(".")
    images = [image for image in file_index.images if is_inside(image, directory)] or file_index.images
    stems_by_prefix: dict[str, dict[int, str]] = defaultdict(dict)
    for image in images:
        match = NUMBERED_STEM.fullmatch(get_stem(image))
        if match:
            stems_by_prefix[match[1]][int(match[2])] = match[0]
    videos = _find_videos(file_index, directory)
    video_path = file_index.root / videos[0] if videos else "VIDEO"
    hint = (
        "Export the task from CVAT with its images, or extract every frame into an empty directory named images: "
        f'ffmpeg -i "{video_path}" -fps_mode passthrough -start_number 0 '
        f'"{path.parent / "images" / "frame_%06d.png"}"'
    )
    if not stems_by_prefix:
        if videos:
            raise UserError(f"{path} annotates a video, but frames cannot be read directly from {videos[0]}. {hint}")
        return {}
    if len(stems_by_prefix) > 1 and CVAT_PREFIX not in stems_by_prefix:
        first, second, *_ = (min(stems.values()) for stems in stems_by_prefix.values())
        raise UserError(
            f"{path} annotates one video, but {first} and {second} are frames of two different videos. {hint}"
        )
    stems = stems_by_prefix.get(CVAT_PREFIX) or next(iter(stems_by_prefix.values()))
    offset = _infer_offset(set(frames), set(stems))
    if offset is None:
        raise UserError(
            f"{path} has {len(frames):,} frames, numbered {min(frames)} to {max(frames)}, but the {len(stems):,} image "
            f"files are numbered {min(stems)} to {max(stems)}, so the offset between them is unknown. {hint}"
        )
    return {frame: stems[frame + offset] for frame in frames if frame + offset in stems}


def _infer_offset(frames: set[int], file_numbers: set[int]) -> int | None:
    """Return the file number of frame 0, or None if the numbers do not determine it."""
    first_number = min(file_numbers)
    has_every_frame = frames <= file_numbers
    if not has_every_frame and file_numbers == set(range(first_number, first_number + len(frames))):
        # One file per frame, in sequence. Unless the frames are consecutive too, these may be the video's first ones.
        return 1 if file_numbers == {frame + 1 for frame in frames} else None
    if first_number == 0:
        return 0
    if {frame + 1 for frame in frames} <= file_numbers and (first_number == 1 or not has_every_frame):
        return 1
    if first_number == 1:  # either the first files of a sequence from 1, or one from 0 that lacks its first file
        return 0 if file_numbers <= frames and (max(frames) in file_numbers or 0 not in frames) else None
    return 0 if has_every_frame or file_numbers <= frames else None


def _is_video_suffix(suffix: str) -> bool:
    mime_type, _ = mimetypes.guess_file_type(f"name{suffix}")
    return (mime_type or "").startswith("video/")


def _find_videos(file_index: FileIndex, directory: str) -> list[str]:
    suffixes = [suffix for suffix in file_index.files_by_suffix if _is_video_suffix(suffix)]
    return [video for video in file_index.get_files(*suffixes) if is_inside(video, directory)]
