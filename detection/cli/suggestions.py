"""Suggestions for an unknown flag. Similar spelling alone is not enough: --conf is unrelated to --json and --config."""

from collections.abc import Collection

MIN_TYPO_LENGTH = 4  # in a shorter name, one edit can give an unrelated word

# Flag names of other detection tools, by the flags that have the same meaning here, in order of preference.
SYNONYMS = {
    ("score-threshold", "threshold"): (
        *("conf", "conf-thres", "conf-threshold", "confidence", "confidence-threshold"),
        *("min-score", "score", "score-thr", "score-thresh", "score-threshold", "thresh", "threshold"),
    ),
    ("nms-iou",): ("iou", "iou-thres", "nms", "nms-thresh", "nms-threshold"),
    ("max-detections",): ("max-det", "max-dets", "top-k", "topk"),
    ("img-size",): ("image-size", "img", "imgsz", "input-size", "resolution"),
    ("batch-size",): ("batch", "bs"),
    ("lr",): ("learning-rate", "lr0"),
    ("opt",): ("optim", "optimiser", "optimizer"),
    ("sched",): ("lr-scheduler", "schedule", "scheduler"),
    ("colour",): ("color", "color-jitter"),
    ("flip",): ("fliplr", "hflip"),
    ("precision",): ("amp", "bf16", "fp16", "half"),
    ("workers",): ("num-workers",),
    ("time-limit",): ("time", "timeout"),
    ("checkpoint", "init"): ("ckpt", "model", "weights"),
    ("out",): ("out-dir", "output", "output-dir", "project", "save-dir"),
    ("save-labels",): ("save-txt",),
    ("seed",): ("random-state",),
}


def suggest_flag(argument: str, known_flags: Collection[str]) -> str | None:
    """Return the flag in `known_flags` that is a synonym of `argument`, or the only one within one typo of it."""
    if not argument.startswith("--"):
        return None
    name = argument.partition("=")[0].removeprefix("--").replace("_", "-").lower()
    if f"--{name}" in known_flags:
        return f"--{name}"
    for targets, synonyms in SYNONYMS.items():
        if name in synonyms:
            return next((f"--{target}" for target in targets if f"--{target}" in known_flags), None)
    if len(name) < MIN_TYPO_LENGTH:
        return None
    matches = [flag for flag in known_flags if _is_one_edit_apart(f"--{name}", flag)]
    return matches[0] if len(matches) == 1 else None


def _is_one_edit_apart(first: str, second: str) -> bool:
    """Return whether one insertion, deletion, substitution or adjacent transposition turns `first` into `second`."""
    while first and first[:1] == second[:1]:
        first = first[1:]
        second = second[1:]
    is_transposition = first[:2] == second[:2][::-1] and first[2:] == second[2:]
    return first[1:] == second or first == second[1:] or first[1:] == second[1:] or is_transposition
