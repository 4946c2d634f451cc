"""The exceptions that the command line reports without a traceback, and helpers for their messages."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from importlib import import_module
from signal import Signals
from typing import Any

MIN_TYPO_SIMILARITY = 0.8  # as SequenceMatcher.ratio measures it
MAX_TYPO_CHARACTERS = 2


class UserError(Exception):
    """Invalid input. The message names the file or parameter, its value, and how to correct it."""


class DivergenceError(UserError):
    """The loss or its gradient became NaN or infinite."""


class DiskFullError(UserError, OSError):
    """A file could not be written for lack of disk space."""


class Terminated(KeyboardInterrupt):
    """SIGTERM interrupted a command. As a KeyboardInterrupt, it gets the same cleanup as Ctrl-C."""


class Stopped(Exception):
    """A signal stopped training. The run in `run_directory` was saved and can be resumed."""

    def __init__(self, signal: int, progress: str, run_directory: object) -> None:
        super().__init__(f"Stopped by {Signals(signal).name} {progress}.")
        self.signal = signal
        self.run_directory = run_directory


def import_extra(module_name: str, feature: str, install_command: str) -> Any:
    """Import an optional dependency of `feature`, or raise a UserError that gives `install_command`."""
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        raise UserError(f"{feature} needs the package {error.name}. Install it with: {install_command}") from error


def format_count(count: int, noun: str) -> str:
    """Return the count with the noun in the singular or plural, such as "1 image" or "2 classes"."""
    if count == 1:
        return f"1 {noun}"
    suffix = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{suffix}"


def suggest_closest(name: str, known_names: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" to append to a message about the unknown `name`, or "" if nothing is close.

    A known name is close if `name` is a misspelling of it, or else if it contains all the words of `name`. Case and
    separators are ignored, so the dashes of two flags do not make them similar.
    """
    words = _split_words(name)
    if not words:
        return ""
    text = "".join(words)
    candidates = []
    for known_name in known_names:
        known_words = _split_words(known_name)
        known_text = "".join(known_words)
        is_typo = _is_typo(text, known_text)
        if is_typo or set(words) <= set(known_words):
            candidates.append((is_typo, SequenceMatcher(None, known_text, text).ratio(), known_name))
    if not candidates:
        return ""
    _, _, closest = max(candidates)
    return f" Did you mean {closest!r}?"


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.casefold())


def _is_typo(text: str, known_text: str) -> bool:
    """Return whether the texts differ by a swap of adjacent characters, or by a small part of their characters."""
    swaps = (text[:index] + text[index + 1] + text[index] + text[index + 2 :] for index in range(len(text) - 1))
    if known_text in swaps:
        return True
    matcher = SequenceMatcher(None, known_text, text)
    matched_count = sum(block.size for block in matcher.get_matching_blocks())
    unmatched_count = max(len(text), len(known_text)) - matched_count
    return unmatched_count <= MAX_TYPO_CHARACTERS and matcher.ratio() >= MIN_TYPO_SIMILARITY
