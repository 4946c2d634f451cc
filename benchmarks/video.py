"""Measure the predict command's throughput and peak memory on two videos, and the model's throughput alone.

    OMP_NUM_THREADS=1 python benchmarks/video.py MODEL SHORT_VIDEO LONG_VIDEO

The long video should be about ten times as long. Throughput is in frames per CPU second, and includes start-up.
"""

import os
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import detection
from detection.inference.video import VideoReader

MODEL_FRAME_COUNT = 100


def benchmark_command(model_path, video_path):
    with TemporaryDirectory() as directory:
        arguments = ["predict", model_path, video_path, "--json", Path(directory, "predictions.json")]
        process = subprocess.Popen([sys.executable, "-m", "detection", *arguments])
        _, _, usage = os.wait4(process.pid, 0)
    frame_count = VideoReader(video_path).frame_count
    throughput = frame_count / (usage.ru_utime + usage.ru_stime)
    print(f"{frame_count} frames: {throughput:.1f} frames/s, peak memory {usage.ru_maxrss / 1024:.0f} MiB")


def benchmark_model(model_path, video_path):
    model = detection.load(model_path)
    images = [frame.image for frame in islice(VideoReader(video_path).iter_frames(), MODEL_FRAME_COUNT)]
    model.predict(images[0])  # warm-up
    start_time = time.process_time()
    frame_count = sum(1 for _ in model.stream(images))
    print(f"Model.stream alone: {frame_count / (time.process_time() - start_time):.1f} frames/s")


def main():
    model_path, *video_paths = map(Path, sys.argv[1:])
    for video_path in video_paths:  # before loading the model, since a child inherits its parent's peak memory
        benchmark_command(model_path, video_path)
    benchmark_model(model_path, video_paths[0])


if __name__ == "__main__":
    main()
