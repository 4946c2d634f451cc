"""Measure the validation mAP50-95, latency and file size of a run's exports, and of a YOLOv5 trained on its split.

    OMP_NUM_THREADS=1 python benchmarks/exports.py DATA RUN DIR [--forms fp32 int8-no-nms-192 ...] [--yolov5 ONNX]

A form may end with an image size. Exports are written to DIR, and existing ones are reused. Latency is the CPU time
from an array to its detections at each model's default threshold, on one thread, at batch size 1. The models alternate
on the same validation images. The YOLOv5 file comes from its export.py, and is run with stratadet's resizing and NMS.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np

import detection
from detection.api.data import open_dataset
from detection.inference.onnx_session import create_session
from detection.metrics.scoring import compute_metrics
from detection.models.nms import NonMaxSuppression, select_candidates
from detection.partitions.partitions import select_evaluation_split
from detection.structures.boxes import clip_boxes, convert_cxcywh_to_xyxy
from detection.structures.instances import Instances
from detection.transforms.geometry import ResizePolicy, extract_crops

IMAGE_COUNT = 10
ROUND_COUNT = 5


def predict_yolov5(session, image, threshold=0.25, nms_iou=0.45):
    """Return YOLOv5's detections in one image. The defaults are those of its detect.py."""
    network_input = session.get_inputs()[0]
    image_size = image.shape[1::-1]
    policy = ResizePolicy(tuple(network_input.shape[:1:-1]), letterbox=True)
    (transform,) = policy.list_transforms(image_size)
    batch = policy.stack_crops(extract_crops(image, image_size, [transform]))
    batch = batch.transpose(0, 3, 1, 2).astype(np.float32, order="C") / 255
    output = session.run(None, {network_input.name: batch})[0][0]  # rows of cxcywh, objectness and class scores
    output = output[output[:, 4] > threshold]
    candidates = select_candidates(convert_cxcywh_to_xyxy(output[:, :4]), output[:, 4:5] * output[:, 5:], 3000)
    detections = NonMaxSuppression(nms_iou, 300)(candidates, threshold)
    return detections.replace_boxes(clip_boxes(transform.invert_boxes(detections.xyxy), image_size))


def predict_dataset_with_yolov5(session, dataset):
    """Predict with the thresholds of YOLOv5's val.py."""
    images = map(dataset.load_image, range(len(dataset)))
    return Instances.concatenate([predict_yolov5(session, image, 0.001, 0.6) for image in images])


def export_form(form, options):
    """Export the run as `form`, such as int8-no-nms-192, unless the file exists. Return its path."""
    path = options.directory / f"{form}.onnx"
    if not path.exists():
        suffix = form.rpartition("-")[2]
        img_size = int(suffix) if suffix.isdecimal() else None
        int8_data = options.data if "int8" in form else None
        detection.export(options.run, path, nms="no-nms" not in form, img_size=img_size, int8=int8_data)
    return path


def measure_milliseconds(predict, images):
    """Return the mean CPU milliseconds per image."""
    start_time = time.process_time()
    for image in images:
        predict(image)
    return 1000 * (time.process_time() - start_time) / len(images)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("data", "run", "directory", "--yolov5"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--forms", nargs="+", default=["fp32", "int8"])
    options = parser.parse_args()
    split_path = str(options.run / "split.json")
    dataset = select_evaluation_split(open_dataset(options.data), "val", split=split_path).dataset
    predict_by_path = {}
    predictions_by_path = {}
    for form in options.forms:
        path = export_form(form, options)
        model = detection.load(path)
        predict_by_path[path] = model.predict
        predictions_by_path[path] = model.predict_dataset(dataset).boxes
    if options.yolov5:
        session = create_session(options.yolov5.read_bytes(), str(options.yolov5))
        predict_by_path[options.yolov5] = partial(predict_yolov5, session)
        predictions_by_path[options.yolov5] = predict_dataset_with_yolov5(session, dataset)

    images = [dataset.load_image(index) for index in np.linspace(0, len(dataset) - 1, IMAGE_COUNT, dtype=int)]
    rounds = [
        [measure_milliseconds(predict, images) for predict in predict_by_path.values()] for _ in range(ROUND_COUNT)
    ]
    latencies = np.median(rounds, axis=0)
    for path, latency in zip(predict_by_path, latencies, strict=True):
        ap = compute_metrics(dataset, predictions_by_path[path], None)["coco_ap"]
        line = f"{path.stem}: mAP50-95 {100 * ap:.2f}, {path.stat().st_size / 1e6:.2f} MB, {latency:.1f} ms"
        if options.yolov5:
            line += f", {latency / latencies[-1]:.2f} times YOLOv5's latency"
        print(line)


if __name__ == "__main__":
    main()
