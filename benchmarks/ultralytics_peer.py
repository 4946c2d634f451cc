"""Print the training images per second of Ultralytics' YOLO26n. gpu.py runs this in the peer's own environment.

python benchmarks/ultralytics_peer.py DATA OUTPUT_DIRECTORY IMAGE_SIZE BATCH_SIZE EPOCHS
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import yaml


def main() -> None:
    data, output_directory = map(Path, sys.argv[1:3])
    image_size, batch_size, epoch_count = map(int, sys.argv[3:6])
    output_directory.mkdir(parents=True)
    (output_directory / "Ultralytics").mkdir()
    (output_directory / "Ultralytics/Arial.ttf").touch()  # otherwise it downloads a font
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(output_directory))
    from ultralytics import YOLO

    names = yaml.safe_load((data / "data.yaml").read_text())["names"]
    settings = output_directory / "data.yaml"
    settings.write_text(json.dumps({"path": str(data), "train": "train/images", "val": "valid/images", "names": names}))
    start_times: list[float] = []
    speeds: list[float] = []

    def record_epoch(trainer: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        speeds.append(len(trainer.train_loader.dataset) / (time.perf_counter() - start_times[-1]))
        if len(speeds) == epoch_count:
            print(f"\n{statistics.median(speeds[epoch_count // 3 :])}")
            sys.exit()

    def skip_download(_: Any) -> bool:
        return True

    import ultralytics.engine.trainer

    ultralytics.engine.trainer.check_amp = skip_download  # its self-check of mixed precision downloads weights
    model = YOLO("yolo26n.yaml")
    model.add_callback("on_train_epoch_start", lambda _: start_times.append(time.perf_counter()))
    model.add_callback("on_train_epoch_end", record_epoch)
    options = {"imgsz": image_size, "batch": batch_size, "cache": "ram", "workers": 16, "project": output_directory}
    model.train(data=settings, epochs=100, val=False, save=False, plots=False, **options)


if __name__ == "__main__":
    main()
