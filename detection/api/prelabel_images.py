"""The images of a --save-labels directory: copies that are identified by content, and committed with their labels."""

import hashlib
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from detection.data.discovery.file_index import FileIndex, get_file_name, get_parent_directory, get_stem, normalize_case
from detection.data.formats import annotation_writers
from detection.utils.errors import UserError
from detection.utils.files import open_atomic, remove_stale_temp_files, rename_with_retry
from detection.utils.locks import lock_exclusively

PENDING_DIRECTORY = ".pending"  # exists from the start of a write until its successful end
LOCK_NAME = ".lock"


class ImageStore:
    """The image copies in `directory`, whose labels are in `label_format`. All returned paths are relative to it."""

    def __init__(self, directory: Path, label_format: str) -> None:
        self.directory = directory
        self.label_format = label_format
        self.image_directory = annotation_writers.IMAGE_DIRECTORIES[label_format]
        self.pending_directory = directory / PENDING_DIRECTORY

    @contextmanager
    def begin_write(self) -> Generator[bool]:
        """Lock the directory and recover from an interrupted write. Yield whether there was one."""
        was_interrupted = self.pending_directory.exists()
        self.pending_directory.mkdir(parents=True, exist_ok=True)
        lock_path = self.pending_directory / LOCK_NAME
        with lock_path.open("a") as lock_file, lock_exclusively(lock_file, self.directory):
            if was_interrupted:
                self._recover()
            yield was_interrupted
        with suppress(OSError):  # another process may have taken the lock since
            lock_path.unlink()
            self.pending_directory.rmdir()

    def assign_paths(self, files: Sequence[Path], labeled_images: Collection[str]) -> dict[Path, str]:
        """Map each file to its own path if it is inside the directory, else to its stored copy, else to a new path."""
        root = self.directory.resolve()
        absolute_paths = {file: file.parent.resolve() / file.name for file in files}
        paths = {
            file: path.relative_to(root).as_posix()
            for file, path in absolute_paths.items()
            if path.is_relative_to(root)
        }
        file_index = FileIndex(self.directory)
        stored_images = {
            image
            for image in file_index.images
            if image in labeled_images or get_parent_directory(image) == self.image_directory
        }
        paths |= self._match_copies([file for file in files if file not in paths], stored_images - set(paths.values()))

        # A label whose image was deleted keeps its stem, or it would be paired with the next image of that name.
        stored_files = [
            *file_index.images,
            *file_index.irregular_files,
            *file_index.get_files(".txt", ".xml"),
            *labeled_images,
        ]
        used_stems = {normalize_case(get_stem(file)) for file in stored_files}
        new_files = [file for file in files if file not in paths]
        names = annotation_writers.assign_unique_names(
            [absolute_paths[file] for file in new_files],
            lambda name: normalize_case(get_stem(name)) not in used_stems,
        )
        return paths | {file: f"{self.image_directory}/{name}" for file, name in zip(new_files, names, strict=True)}

    def add_image(self, file: Path, relative_path: str, write_label: Callable[[], None] = lambda: None) -> None:
        """Copy `file` to `relative_path`, unless that exists, and call `write_label` before the copy is visible.

        In YOLO format, a visible image without a label file would be read as background.
        """
        if os.path.lexists(self.directory / relative_path):
            write_label()
            return
        pending_image = self.pending_directory / get_file_name(relative_path)
        annotation_writers.copy_image(file, pending_image, link=False)
        write_label()
        self._commit(pending_image)

    def list_symlinks(self) -> list[Path]:
        """Return the images that are symlinks. Raise UserError if a target was modified after it was linked."""
        symlinks = [path for path in self.directory.glob(f"{self.image_directory}/*") if path.is_symlink()]
        symlinks = [path for path in symlinks if path.is_file()]
        for path in symlinks:
            if path.stat().st_mtime > path.lstat().st_mtime:
                raise UserError(
                    f"{path} is a symlink to {path.resolve()}, which was modified after it was labeled. Replace the "
                    "symlink with a copy of the image that its label belongs to, or delete it and its label."
                )
        return symlinks

    def replace_symlinks(self) -> None:
        """Replace each symlink with a copy of its target, so that its label cannot outlive the image."""
        for path in self.list_symlinks():
            with open_atomic(path) as copy, path.open("rb") as target:
                shutil.copyfileobj(target, copy)

    def has_label_file(self, relative_path: str) -> bool:
        if self.label_format == "coco":
            return False
        return os.path.lexists(self.directory / annotation_writers.get_label_path(relative_path, self.label_format))

    def _commit(self, pending_image: Path) -> None:
        (self.directory / self.image_directory).mkdir(exist_ok=True)
        rename_with_retry(pending_image, self.directory / self.image_directory / pending_image.name)

    def _recover(self) -> None:
        """Commit each pending image whose label was written, and delete the others, which may be truncated."""
        for pending_image in list(self.pending_directory.glob("[!.]*")):
            if self.has_label_file(f"{self.image_directory}/{pending_image.name}"):
                self._commit(pending_image)
            else:
                pending_image.unlink()
        for directory, _, _ in self.directory.walk():
            remove_stale_temp_files(directory)

    def _match_copies(self, files: Sequence[Path], stored_images: Collection[str]) -> dict[Path, str]:
        """Match `files` one to one with byte-identical stored images. Only files of equal size are hashed."""
        file_sizes = {file: file.stat().st_size for file in files}
        stored_sizes = {image: (self.directory / image).stat().st_size for image in sorted(stored_images)}
        common_sizes = set(file_sizes.values()) & set(stored_sizes.values())
        images_by_digest = defaultdict(list)
        for image, size in stored_sizes.items():
            if size in common_sizes:
                images_by_digest[_compute_digest(self.directory / image)].append(image)
        matches = {}
        for file, size in file_sizes.items():
            candidates = images_by_digest[_compute_digest(file)] if size in common_sizes else []
            if candidates:
                matches[file] = next(
                    (image for image in candidates if get_file_name(image) == file.name), candidates[0]
                )
                candidates.remove(matches[file])
        return matches


def _compute_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
