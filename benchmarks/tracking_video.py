"""Count the line crossings of a generated video with 50 objects per frame, and measure the cost of tracking.

    OMP_NUM_THREADS=1 python benchmarks/tracking_video.py DIRECTORY

The first call trains a model in DIRECTORY for two minutes, on generated images. Times are CPU time. The
peak memory is that of the process, so read it from a second call, which does not train.
"""

import json
import resource
import sys
import time
from collections import Counter
from pathlib import Path

import cv2
import numpy as np

import detection
from detection.api.predict import predict
from detection.cli.process import tune_process
from detection.inference.video_writer import open_video_writer

WIDTH = 640
HEIGHT = 480
LANE_COUNT = 10
SPACING = 128  # pixels between the objects of a lane, so that each lane shows five
FRAME_RATE = 25
SHORT_FRAME_COUNT = 128
LONG_FRAME_COUNT = 10 * SHORT_FRAME_COUNT
CLASS_NAMES = ("circle", "square", "triangle")
LINE_X = 320
COUNTING_OPTIONS = {"track": True, "lines": [(LINE_X, 0, LINE_X, HEIGHT)], "zones": ["128,0,512,0,512,480,128,480"]}


class Scene:
    """Lanes of shapes that move left or right, by 2 to 6 pixels per frame."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.seed = seed
        self.background = cv2.resize(rng.integers(0, 110, (6, 8, 3), np.uint8), (WIDTH, HEIGHT))
        self.speeds = rng.integers(2, 7, LANE_COUNT) * rng.choice([-1, 1], LANE_COUNT)
        self.offsets = rng.integers(SPACING, size=LANE_COUNT)

    def list_objects(self, frame_number):
        """Return (key, label, x, y, radius, color) for each object that is at least partly visible."""
        objects = []
        for lane in range(LANE_COUNT):
            shift = int(self.offsets[lane] + self.speeds[lane] * frame_number)
            for x in range(shift % SPACING - SPACING, WIDTH + SPACING, SPACING):
                key = (lane, (x - shift) // SPACING % 2**16)
                rng = np.random.default_rng([self.seed, *key])
                radius = int(rng.integers(12, 21))
                if -radius < x < WIDTH + radius:
                    y = (2 * lane + 1) * HEIGHT // (2 * LANE_COUNT)
                    objects.append((key, int(rng.integers(3)), x, y, radius, rng.integers(130, 256, 3).tolist()))
        return objects

    def render_frame(self, frame_number):
        image = self.background.copy()
        for _, label, x, y, radius, color in self.list_objects(frame_number):
            corners = np.array([(-1, 1), (1, 1), (0, -1)] if label == 2 else [(-1, 1), (1, 1), (1, -1), (-1, -1)])
            if label == 0:
                cv2.circle(image, (x, y), radius, color, cv2.FILLED)
            else:
                cv2.fillConvexPoly(image, corners * radius + (x, y), color)
        return image

    def count_crossings(self, frame_count):
        """Return the number of centers that cross the line, by direction and class name."""
        counts = Counter()
        previous_x = {}
        for frame_number in range(frame_count):
            for key, label, x, *_ in self.list_objects(frame_number):
                if (previous_x.get(key, x) < LINE_X) != (x < LINE_X):
                    counts["in" if x >= LINE_X else "out", CLASS_NAMES[label]] += 1
                previous_x[key] = x
        return counts

    def is_line_clear(self, frame_number):
        """Return whether no center is so near the line that its side is ambiguous."""
        return all(abs(x - LINE_X) > radius / 3 for _, _, x, _, radius, _ in self.list_objects(frame_number))


def train_model(directory):
    data = directory / "data"
    (data / "images").mkdir(parents=True)
    (data / "labels").mkdir()
    (data / "classes.txt").write_text("\n".join(CLASS_NAMES))
    for seed in range(1000, 1080):
        scene = Scene(seed)
        cv2.imwrite(str(data / f"images/{seed}.jpg"), scene.render_frame(0))
        rows = []
        for _, label, x, y, radius, _ in scene.list_objects(0):
            left, right = np.clip([x - radius, x + radius + 1], 0, WIDTH) / WIDTH
            rows.append(f"{label} {(left + right) / 2} {(y + 0.5) / HEIGHT} {right - left} {(2 * radius + 1) / HEIGHT}")
        (data / f"labels/{seed}.txt").write_text("\n".join(rows))
    detection.train(data, out=directory / "run", time_limit=120)


def write_video(path, scene, frame_count):
    with open_video_writer(path, FRAME_RATE) as write_frame:
        for frame_number in range(frame_count):
            write_frame(scene.render_frame(frame_number))


def measure_milliseconds(directory, frame_count, **options):
    """Run `predict --json` on a video, and return its time per frame, without loading the model."""
    summary = predict(directory / "run", [directory / f"{frame_count}.mp4"], json=directory / "boxes.json", **options)
    return 1000 * summary.total_seconds / summary.image_count


def check_counts(directory, scene, frame_count):
    milliseconds = measure_milliseconds(directory, frame_count, counts=directory / "counts.json", **COUNTING_OPTIONS)
    (line,) = json.loads((directory / "counts.json").read_text())["videos"][0]["lines"]
    actual = Counter((crossing["direction"], crossing["category_name"]) for crossing in line["crossings"])
    expected = scene.count_crossings(frame_count)
    peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{frame_count} frames: {actual.total()} of {expected.total()} crossings, equal by direction and class: "
        f"{actual == expected}; {milliseconds:.1f} ms per frame; peak memory {peak_memory:.0f} MiB"
    )


def compare_times(directory):
    """Print the time per frame of each mode, as the best of interleaved passes."""
    modes = {"plain": {}, "--track": {"track": True}, "with a line and a zone": COUNTING_OPTIONS}
    passes = [
        [measure_milliseconds(directory, SHORT_FRAME_COUNT, **options) for options in modes.values()] for _ in range(2)
    ]
    best_times = np.min(passes, axis=0)
    for name, milliseconds in zip(modes, best_times, strict=True):
        print(f"{name}: {milliseconds:.1f} ms per frame ({milliseconds / best_times[0] - 1:+.1%})")


def main():
    directory = Path(sys.argv[1])
    if not (directory / "run").exists():
        train_model(directory)
    end_frames = (0, SHORT_FRAME_COUNT - 1, LONG_FRAME_COUNT - 1)
    scene = next(scene for scene in map(Scene, range(1000)) if all(map(scene.is_line_clear, end_frames)))
    for frame_count in (SHORT_FRAME_COUNT, LONG_FRAME_COUNT):
        if not (directory / f"{frame_count}.mp4").exists():
            write_video(directory / f"{frame_count}.mp4", scene, frame_count)
    tune_process()  # as the command does
    time.perf_counter = time.process_time  # predict's clock, so that other processes do not affect the times
    check_counts(directory, scene, SHORT_FRAME_COUNT)
    compare_times(directory)
    check_counts(directory, scene, LONG_FRAME_COUNT)


if __name__ == "__main__":
    main()
