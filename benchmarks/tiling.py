"""Compare tiled prediction with SAHI's, on mosaics of 3 × 3 validation images of DATA.

    python benchmarks/tiling.py DATA RUN

All images must have the same size. SAHI (pip install sahi) runs RUN's model with its default slicing and merging.
"""

import resource
import sys
import time
from dataclasses import replace
from typing import Any

import numpy as np
from sahi.models.base import DetectionModel
from sahi.predict import get_sliced_prediction
from sahi.prediction import ObjectPrediction

import detection
from detection.api.data import open_dataset
from detection.cli.process import tune_process
from detection.metrics.scoring import compute_metrics
from detection.partitions.partitions import Partitions
from detection.structures.instances import Instances

SCORE_THRESHOLD = 0.05
GRID_SIDE = 3
CELL_COUNT = GRID_SIDE**2


class SahiAdapter(DetectionModel):
    def set_model(self, model: Any, **_: Any) -> None:
        """Disable the model's own tiling, so that it predicts each of SAHI's slices as one input."""
        policy = replace(model.predictor.geometry, min_scale=0)
        self.model = replace(model, predictor=replace(model.predictor, geometry=policy))

    def perform_inference(self, image: np.ndarray) -> None:
        self._original_predictions = self.model.predict(image, SCORE_THRESHOLD)

    def _create_object_prediction_list_from_original_predictions(
        self, shift_amount_list: Any = (0, 0), full_shape_list: Any = None
    ) -> None:
        detections = self._original_predictions
        shift = np.ravel(shift_amount_list).tolist()
        full_shape = np.ravel(full_shape_list).tolist()
        columns = detections.boxes.tolist(), detections.labels.tolist(), detections.names, detections.scores.tolist()
        predictions = [
            ObjectPrediction(box, label, name, score=score, shift_amount=shift, full_shape=full_shape)
            for box, label, name, score in zip(*columns, strict=True)
        ]
        self._object_prediction_list_per_image = [predictions]


def join_cells(cells: Instances, cell_size: np.ndarray) -> Instances:
    """Shift the boxes of each CELL_COUNT consecutive images to their grid cells, and group them as one image."""
    mosaic_indices, cell_indices = np.divmod(cells.image_indices, CELL_COUNT)
    rows, columns = np.divmod(cell_indices, GRID_SIDE)
    offsets = np.tile(np.column_stack([columns, rows]) * cell_size, 2)
    mosaic_count = cells.image_count // CELL_COUNT
    return Instances.from_rows(mosaic_count, mosaic_indices, cells.xyxy + offsets, cells.labels, scores=cells.scores)


def main(data: str, run: str) -> None:
    tune_process()
    model = detection.load(run)
    sahi_model = SahiAdapter(model=model, device="cpu")
    cells = Partitions.from_dataset(open_dataset(data)).val
    mosaic_count = len(cells) // CELL_COUNT
    cells = cells.select_images(np.arange(mosaic_count * CELL_COUNT))
    cell_size = cells.sizes[0]
    cell_images = [cells.load_image(index) for index in range(len(cells))]
    grids = np.reshape(cell_images, (mosaic_count, GRID_SIDE, GRID_SIDE, *cell_images[0].shape))
    del cell_images  # so that it does not count toward the peak memory
    mosaics = replace(cells.select_images(np.arange(mosaic_count)), boxes=join_cells(cells.boxes, cell_size))

    def predict_tiled(image: np.ndarray) -> Instances:
        detections = model.predict(image, SCORE_THRESHOLD)
        return Instances.from_image(detections.boxes, detections.labels, detections.scores)

    def predict_cells(image: np.ndarray) -> Instances:
        """Predict the original images separately, as a reference in which no seam cuts an object."""
        crops = [crop for row in np.vsplit(image, GRID_SIDE) for crop in np.hsplit(row, GRID_SIDE)]
        return join_cells(Instances.concatenate([predict_tiled(crop) for crop in crops]), cell_size)

    def predict_with_sahi(image: np.ndarray) -> Instances:
        predictions = get_sliced_prediction(image, sahi_model, verbose=0).object_prediction_list
        xyxy = [prediction.bbox.to_xyxy() for prediction in predictions]
        labels = [prediction.category.id for prediction in predictions]
        scores = [prediction.score.value for prediction in predictions]
        return Instances.from_rows(1, [0] * len(predictions), xyxy, labels, scores=scores)

    for name, predict in (("cells", predict_cells), ("tiled", predict_tiled), ("SAHI", predict_with_sahi)):
        start_time = time.process_time()
        results = [predict(np.vstack([np.hstack(row) for row in grid])) for grid in grids]
        seconds = (time.process_time() - start_time) / mosaic_count
        ap = compute_metrics(mosaics, Instances.concatenate(results), None)["coco_ap"]
        peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(
            f"{name:<6} mAP50-95 {100 * ap:.1f}  {seconds:.1f} CPU s per mosaic  peak memory {peak_mib:,.0f} MiB",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
