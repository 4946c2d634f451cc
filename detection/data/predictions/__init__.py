"""Read and write the prediction files of any detector.

File formats: `coco` and `text` read a file into `PredictionRows` (`rows`) without interpreting its numbers or ids.
Parser: `parser` converts rows to `Instances` according to a `PredictionFormat` (`prediction_format`), with the help of
    `name_resolver` and `resizing`.
Format detection: `format_detection.read_predictions` is the entry point. It rejects a file that matches the ground
    truth far better in another format, as `box_format_detection`, `resize_detection` and `class_id_detection` find.
"""

from detection.data.predictions.coco import build_coco_results, write_coco_results
from detection.data.predictions.prediction_format import PredictionFormat
from detection.data.predictions.text import write_voc_results

__all__ = ["PredictionFormat", "build_coco_results", "write_coco_results", "write_voc_results"]
