"""Measure the time and peak memory of reading annotations, in a new process per run, against pycocotools for COCO.

python benchmarks/read_speed.py DATA [--images] [--runs 3]
"""

import argparse
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from multiprocessing import get_context


def measure_reader(reader: str, data: str) -> tuple[float, float]:
    """Return the seconds that `reader` takes on `data`, and the peak memory of the process in MiB."""
    # Import inside the function, so that each reader's peak memory includes only its own modules.
    if reader == "pycocotools":
        from pycocotools.coco import COCO

        read = partial(COCO, data)
    elif reader == "image checks":
        from detection.data import read_dataset
        from detection.data.checks import check_images

        read = partial(check_images, read_dataset(data))
    else:
        from detection.data import read_dataset

        read = partial(read_dataset, data)
    start_time = time.perf_counter()
    with redirect_stdout(None):
        result = read()  # noqa: F841  (freeing it is not part of reading)
    return time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--images", action="store_true", help="also time the checks of the images")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    readers = ["stratadet"]
    if options.data.endswith(".json"):
        readers.append("pycocotools")
    if options.images:
        readers.append("image checks")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for reader in readers:
            runs = [pool.submit(measure_reader, reader, options.data).result() for _ in range(options.runs)]
            seconds, mebibytes = map(statistics.median, zip(*runs, strict=True))
            print(f"{reader:<14}{seconds:6.2f} s {mebibytes:6.0f} MiB at peak (median of {options.runs})")


if __name__ == "__main__":
    main()
