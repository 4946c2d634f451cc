"""Score the default tracker on SORT's published MOT15 detections, with TrackEval, MOTChallenge's scorer.

    pip install --no-deps trackeval tabulate
    python benchmarks/tracking_mot15.py DIRECTORY

DIRECTORY has SEQUENCE/det/det.txt from data/train of github.com/abewley/sort, and SEQUENCE/gt/gt.txt from MOT15.
The score threshold is tuned as a model's is, for the fewest false positives and false negatives, on the five
sequences that are not scored.
"""

import io
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment
from trackeval.metrics import CLEAR

from detection.api.predict_tracks import format_mot_rows
from detection.inference.detections import Detections, FramePosition, ImageOrigin
from detection.inference.selection import DetectionSelector
from detection.inference.tracking import Tracker, compute_continuation_scores
from detection.structures.boxes import compute_iou, convert_xywh_to_xyxy
from detection.structures.instances import Instances

TUNING_SEQUENCES = ("ADL-Rundle-6", "ETH-Bahnhof", "KITTI-13", "PETS09-S2L1", "TUD-Stadtmitte")
# The frame rate, and the MOTA and identity switches in SORT's README.
SCORED_SEQUENCES = {
    "TUD-Campus": (25, 62.7, 6),
    "ETH-Sunnyday": (14, 59.1, 22),
    "ETH-Pedcross2": (14, 45.4, 77),
    "ADL-Rundle-8": (30, 28.6, 103),
    "Venice-2": (30, 18.6, 57),
    "KITTI-17": (10, 60.2, 9),
}
SORT_OVERALL = (34.0, 274)
METRIC_NAMES = ["CLR_TP", "CLR_FN", "CLR_FP", "IDSW"]


def read_frames(source, frame_count=0):
    """Return the ids, xyxy boxes and scores of each frame of a MOT text file. Rows with the score 0 are ignored."""
    rows = np.loadtxt(source, delimiter=",")
    frame_count = frame_count or int(rows[:, 0].max())
    rows = rows[rows[:, 6] > 0]
    frames = (rows[rows[:, 0] == number] for number in range(1, frame_count + 1))
    return [(frame[:, 1].astype(int), convert_xywh_to_xyxy(frame[:, 2:6]) - 1, frame[:, 6]) for frame in frames]


def read_sequence(directory):
    detections = read_frames(directory / "det/det.txt")
    return detections, read_frames(directory / "gt/gt.txt", len(detections))


def tune_threshold(root):
    scores = []
    gains = []  # 1 for a true positive, and -1 for a false positive
    for name in TUNING_SEQUENCES:
        for (_, boxes, frame_scores), (_, gt_boxes, _) in zip(*read_sequence(root / name), strict=True):
            is_match = compute_iou(boxes[:, None], gt_boxes) >= 0.5
            rows, columns = linear_sum_assignment(is_match * frame_scores[:, None], maximize=True)
            frame_gains = np.full(len(boxes), -1)
            frame_gains[rows[is_match[rows, columns]]] = 1
            scores += frame_scores.tolist()
            gains += frame_gains.tolist()
    order = np.argsort(scores)[::-1]
    return scores[order[np.cumsum(np.array(gains)[order]).argmax()]]


def track_sequence(frames, threshold, frame_rate):
    """Return the text that `predict --track --mot` would write for these detections."""
    thresholds = np.array([threshold])
    selector = DetectionSelector(thresholds, compute_continuation_scores(thresholds), np.ones(1, bool))
    image_size = tuple(np.concatenate([boxes for _, boxes, _ in frames])[:, 2:].max(axis=0))
    tracker = Tracker(selector.thresholds, 1 / frame_rate)
    parts = []
    for number, (_, boxes, scores) in enumerate(frames):
        instances = selector(Instances.from_image(boxes, np.zeros(len(boxes), int), scores))
        origin = ImageOrigin(image_size, frame=FramePosition(number, number / frame_rate, 1 / frame_rate))
        parts.append(format_mot_rows(tracker.update(Detections(instances, ["person"], origin))))
    return "".join(parts)


def count_errors(text, ground_truth):
    tracks = read_frames(io.StringIO(text), len(ground_truth))
    gt_ids = [frame[0] for frame in ground_truth]
    track_ids = [frame[0] for frame in tracks]
    data = {
        "num_timesteps": len(tracks),
        "num_gt_ids": np.concatenate(gt_ids).max() + 1,
        "num_gt_dets": sum(map(len, gt_ids)),
        "num_tracker_dets": sum(map(len, track_ids)),
        "gt_ids": gt_ids,
        "tracker_ids": track_ids,
        "similarity_scores": [compute_iou(a[1][:, None], b[1]) for a, b in zip(ground_truth, tracks, strict=True)],
    }
    return CLEAR({"PRINT_CONFIG": False}).eval_sequence(data)


def print_row(name, counts, sort_mota, sort_switches):
    true_positives, misses, false_positives, switches = (int(counts[key]) for key in METRIC_NAMES)
    mota = 100 * (1 - (misses + false_positives + switches) / (true_positives + misses))
    print(f"| {name} | {mota:.1f} | {sort_mota} | {switches} | {sort_switches} | {false_positives} | {misses} |")


def main():
    root = Path(sys.argv[1])
    threshold = tune_threshold(root)
    print(f"Tuned score threshold: {threshold:.3f}")
    print("| sequence | MOTA | SORT's | identity switches | SORT's | false positives | misses |")
    totals = Counter()
    for name, (frame_rate, *sort_results) in SCORED_SEQUENCES.items():
        detections, ground_truth = read_sequence(root / name)
        counts = count_errors(track_sequence(detections, threshold, frame_rate), ground_truth)
        totals.update({key: counts[key] for key in METRIC_NAMES})
        print_row(name, counts, *sort_results)
    print_row("overall", totals, *SORT_OVERALL)


if __name__ == "__main__":
    main()
