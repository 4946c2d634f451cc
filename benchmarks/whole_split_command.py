"""Measure the time and peak memory of the split command, from the interpreter's start to the last file written.

python benchmarks/whole_split_command.py DATA [the command's flags]

make_big_coco.py writes a COCO file of train2017's size.
"""

import resource
import statistics
import subprocess
import sys
import tempfile
import time

RUN_COUNT = 3


def main(arguments: list[str]) -> None:
    seconds = []
    for _ in range(RUN_COUNT):
        with tempfile.TemporaryDirectory() as output_directory:
            command = [sys.executable, "-m", "detection", "split", *arguments, "--out", output_directory]
            start_time = time.perf_counter()
            stdout = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
            seconds.append(time.perf_counter() - start_time)
    peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(*(line for line in stdout.splitlines() if line.startswith(("Data:", "Split:"))), sep="\n")
    median = statistics.median(seconds)
    print(f"median {median:.2f} s ({min(seconds):.2f} to {max(seconds):.2f}), {peak_bytes / 1e9:.2f} GB")


if __name__ == "__main__":
    main(sys.argv[1:])
