import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

from detection.data import read_dataset
from detection.metrics.scoring import Evaluation, compute_metrics
from detection.reporting.charts import build_threshold_chart, fit_axis
from detection.reporting.report import write_run_report
from detection.reporting.terminal import format_epoch_line, format_metrics, format_table
from detection.reporting.worst_images import find_worst_images

CLASS_NAMES = ("<b>x</b>", '"><script>é猫', "{{ 1+1 }}$a_b$")


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.links = []
        self.texts = []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, text):
        self.texts.append(text.strip())


@pytest.fixture
def dataset(shapes):
    return replace(read_dataset(shapes), class_names=CLASS_NAMES)


def render_report(path, dataset, predictions, history=None):
    summary = compute_metrics(dataset, predictions, None, tuned_on="val")
    assert "tuned on val" in format_metrics(summary)
    history = history or [summary | {"epoch": 1, "loss": 2.0}]
    write_run_report(
        path,
        title=CLASS_NAMES[1],
        model=CLASS_NAMES[1],
        validation=dataset,
        predictions=predictions,
        summary=summary | {"best_epoch": 1},
        history=history,
        training=dataset,
        plan=[f"No flips, since {CLASS_NAMES[0]} may be mirrored."],
        input_scale=0.1,
    )
    assert not re.search(r"\b(nan|inf|None)\b", re.sub(r'base64,[^"]*', "", path.read_text("utf-8")))
    return ParsedPage(path)


def test_report_is_self_contained_and_escapes_names(tmp_path, dataset):
    page = render_report(tmp_path / "report.html", dataset, dataset.boxes.remap_labels([0, 2, 1]))
    assert {*CLASS_NAMES, "Training loss", "Split balance", "Confusion matrix"} <= set(page.texts)
    assert {"No flips, since <b>x</b> may be mirrored.", "Objects are too small for the input size."} <= set(page.texts)
    assert not {"script", "link"} & set(page.tags)
    assert "x" not in page.texts
    assert len(page.links) == 12
    assert all(link.startswith("data:image/jpeg") for link in page.links)


def test_report_draws_boxes_without_images(tmp_path, dataset):
    without_images = replace(dataset, root=tmp_path, sizes=0 * dataset.sizes)
    page = render_report(tmp_path / "report.html", without_images, dataset.boxes.remap_labels([0, 2, 1]))
    assert (page.links, page.texts.count("(image unavailable)")) == ([], 12)


def test_report_handles_a_diverged_run_and_an_empty_partition(tmp_path, dataset):
    empty = dataset.boxes[dataset.boxes.labels < 0]
    history = [{"epoch": 1, "loss": float("nan"), "clf_err": None}]
    render_report(tmp_path / "report.html", dataset, empty, history)
    assert (
        "No image has an error." in render_report(tmp_path / "report.html", replace(dataset, boxes=empty), empty).texts
    )


def test_worst_images_lists_the_false_negatives(dataset):
    ground_truth = dataset.boxes
    image_index = ground_truth.counts_per_image.argmax()
    (overlay,) = find_worst_images(
        Evaluation(dataset, ground_truth[ground_truth.image_indices != image_index], 0, with_coco=False)
    )
    assert overlay.file_name == dataset.files[image_index]
    assert [box[:2] for box in overlay.boxes] == [
        ("false negative", xywh) for xywh in ground_truth.xywh[ground_truth.get_image_slice(image_index)].tolist()
    ]


def test_threshold_chart_plots_exact_curve_points(dataset):
    predictions = replace(dataset.boxes, scores=np.where(dataset.boxes.labels == 0, 1.0, 0.25))
    evaluation = Evaluation(dataset, predictions, 1, with_coco=False)
    expected = f"1.000,{evaluation.summary['det_err']:.3f} 0.250,0.000"
    assert build_threshold_chart(evaluation).lines["detection error"] == expected


@pytest.mark.parametrize("values", [[], [0.93], [-7.5, 120], [-3], [1e-7]])
def test_axis_covers_its_values(values):
    axis = fit_axis(values)
    assert all(0 <= position <= 1 for position in axis.normalize_values(values))
    assert 2 <= len(axis.compute_ticks()) <= 8


@pytest.mark.parametrize(
    ("ap", "expected"), [({"coco_ap": 0.25}, "25.00%"), ({"coco": {"AP": 0.5}}, "50.00%"), ({}, "n/a")]
)
def test_records_of_any_version_give_an_epoch_line_and_a_report(tmp_path, dataset, ap, expected):
    record = dict.fromkeys(["epoch", "loss", "voc_map", "loc_err", "clf_err", "det_err"], 1) | ap
    assert f"mAP50-95 {expected}  mAP50" in format_epoch_line(
        "epoch 1", record | {"images_per_second": 1, "seconds": 1}
    )
    assert "Validation mAP" in render_report(tmp_path / "report.html", dataset, dataset.boxes, [record]).texts


def test_epoch_line_shows_precision_and_recall():
    record = {"loss": 1.5, "coco_ap": 0.2, "voc_map": 0.4, "det_precision": 0.75, "det_recall": 0.5}
    record |= {"loc_err": 0.3, "clf_err": None, "det_err": 0.4, "images_per_second": 15, "seconds": 55}
    assert format_epoch_line("epoch 1", record) == (
        "epoch 1  loss 1.500  mAP50-95 20.00%  mAP50 40.00%  precision 75.00%  recall 50.00%"
        "  loc err 30.00%  clf err n/a  det err 40.00%  15.0 images/s  55 s"
    )


def test_wide_characters_keep_columns_aligned():
    assert format_table([["猫", "1"], ["cat", "22"]]) == "  猫    1\n  cat  22"
