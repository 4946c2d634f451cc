"""--init with --keep-classes."""

import shutil
import signal
from dataclasses import replace

import pytest
import torch

import detection
from detection.config import make_config
from detection.data import read_dataset
from detection.data.classes import remap_classes
from detection.data.synthetic import write_shapes
from detection.inference.checkpoint import Checkpoint
from detection.inference.provenance import ExportedProvenance
from detection.models.detector import Batch, build_detector
from detection.models.ops import select_top_candidates
from detection.models.strata.multi_network import transfer_weights
from detection.partitions.partitions import Partitions
from detection.training.configuration import ConfigRequest, has_all_classes
from detection.training.interruptions import StopRequest
from detection.training.kept_classes import get_kept_thresholds, select_validation_model
from detection.training.start import build_initial_model
from detection.utils.errors import Stopped, UserError

# The dataset gets one new class, and its circles and triangles have no labels.
OPTIONS = {"keep_classes": True, "map_classes": ["square=block", "circle=", "triangle="], "epochs": 2, "device": "cpu"}
SMALL_MODEL = {"backbone": "test_resnet", "img_size": 64, "neck_width": 16, "init": "run", "keep_classes": True}


def build_small_model(network_labels, class_names=("a", "b", "c")):
    return build_detector(make_config("fast", SMALL_MODEL), class_names, {"network_labels": network_labels}).eval()


@pytest.fixture(scope="module")
def new_data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data") / "new"
    write_shapes(directory, 40, seed=1)
    return directory


@pytest.fixture(scope="module")
def extended_run(new_data, trained_run, tmp_path_factory):
    return detection.train(
        new_data, out=tmp_path_factory.mktemp("extended") / "run", init=trained_run.folder, **OPTIONS
    )


def test_the_model_learns_the_new_class_and_keeps_the_unlabeled_ones(shapes, trained_run, extended_run):
    model = extended_run.model
    assert model.class_names == ("block", "circle", "square", "triangle")
    assert len(set(model.class_ids)) == 4
    assert extended_run.config.input_size == trained_run.config.input_size
    assert extended_run.scores["voc_map"] > 0.3
    before, after = (
        detection.evaluate(shapes, checkpoint=run.folder, partition="all") for run in (trained_run, extended_run)
    )
    for name in ("circle", "triangle"):
        assert after["per_class"][name]["voc_ap"] > before["per_class"][name]["voc_ap"] - 0.1 > 0.3


def test_validation_ignores_the_kept_classes(new_data, extended_run):
    metrics = detection.evaluate(
        new_data, checkpoint=extended_run.folder, partition="val", map_classes=["circle=", "triangle="]
    )
    assert "square" in metrics["classes_left_out"]
    for name in ("coco_ap", "det_err"):
        assert metrics[name] == pytest.approx(extended_run.scores[name], abs=1e-6)


def test_a_run_resumes_exactly_after_its_init_model_is_deleted(new_data, trained_run, extended_run, tmp_path):
    init_path = shutil.copy(trained_run.folder / "best.pt", tmp_path / "init.pt")
    options = OPTIONS | {"out": tmp_path / "run", "init": init_path, "resume": True}
    stop = StopRequest()
    with pytest.raises(Stopped):
        detection.train(new_data, **options, stop=stop, callbacks=[lambda _: setattr(stop, "signal", signal.SIGINT)])
    init_path.unlink()
    run = detection.train(new_data, **options)
    assert run.history == extended_run.history
    actual, expected = (torch.load(directory / "last.pt") for directory in (run.folder, extended_run.folder))
    torch.testing.assert_close(actual["weights"], expected["weights"], atol=0, rtol=0)
    assert torch.load(run.folder / "best.pt")["state"] is None


def test_a_later_fine_tuning_does_not_inherit_the_flag(extended_run):
    assert not ConfigRequest(None, {"init": extended_run.folder}).config.keep_classes


def test_an_export_is_evaluated_on_the_kept_classes_too(extended_run):
    provenance = ExportedProvenance.unpack(extended_run.model.checkpoint.pack(), has_explicit_threshold=False)
    assert provenance.keeps_classes
    assert provenance.class_map == ("square=block",)


def test_a_shared_class_is_not_duplicated_and_the_warning_names_the_flag(new_data, trained_run, stratadet):
    command = ("train", new_data, "--init", trained_run.folder, "--download-only", "--map-classes", "circle=")
    assert "will not detect circle. Pass --keep-classes" in stratadet(*command)
    assert "are kept, and are not validated: circle\n" in stratadet(*command, "--keep-classes")


def test_the_kept_network_has_the_exact_weights_of_the_init_model(trained_run, extended_run):
    (kept_network,) = extended_run.model.checkpoint.build_model().kept
    torch.testing.assert_close(kept_network.state_dict(), trained_run.model.checkpoint.weights, atol=0, rtol=0)


def test_the_kept_classes_keep_their_score_threshold(shapes, trained_run, extended_run):
    old_threshold = trained_run.model.threshold
    new_threshold = extended_run.scores["threshold"]
    assert new_threshold != old_threshold
    expected = {"block": new_threshold} | dict.fromkeys(trained_run.model.class_names, old_threshold)
    assert extended_run.model.threshold == expected
    metrics = detection.evaluate(shapes, checkpoint=extended_run.folder, map_classes=["block="])
    assert (metrics["threshold"], metrics["threshold_tuned_on"]) == (old_threshold, None)


def test_a_threshold_for_the_new_classes_does_not_replace_that_of_the_kept_ones(new_data, trained_run, extended_run):
    kept_thresholds = dict.fromkeys(trained_run.model.class_names, trained_run.model.threshold)
    result = detection.choose_threshold(
        new_data, extended_run.folder, min_recall=0.1, map_classes=["circle=", "triangle="]
    )
    assert result["threshold"] == {"block": result["points"][0]["threshold"]} | kept_thresholds

    checkpoint = Checkpoint.load(extended_run.folder)
    model = replace(
        checkpoint, config=replace(checkpoint.config, threshold=0.9)
    ).build_model()  # as in crossval's refit
    assert get_kept_thresholds(model, Checkpoint.load(trained_run.folder)) == kept_thresholds


def test_validation_runs_the_kept_networks_only_for_a_class_of_the_dataset(new_data):
    dataset = read_dataset(new_data)
    model = build_small_model([[0, 1, 2], [3]], "abcd")
    assert select_validation_model(model, dataset) is model.trained
    model = build_small_model([[0, 2], [1, 3]], "abcd")
    assert select_validation_model(model, dataset) is model


def test_the_loss_maps_the_labels_to_those_of_the_trained_network():
    model = build_small_model([[0, 2], [1]])
    boxes = torch.tensor([[[8.0, 8, 40, 40], [0, 0, 0, 0]]])
    losses = []
    for detector, label in ((model, 2), (model.trained, 1)):
        torch.manual_seed(0)
        losses.append(detector.loss(Batch(model.probe(), boxes, torch.tensor([[label, -1]]))))
    torch.testing.assert_close(*losses)


def test_each_class_is_scored_by_its_own_network():
    model = build_small_model([[0, 2], [1]])
    images = model.probe()
    with torch.no_grad():
        trained_rows, kept_rows = model.predict_all_boxes(images)[0].chunk(2)
        torch.testing.assert_close(trained_rows[:, [0, 1, 2, 3, 4, 6]], model.trained.predict_all_boxes(images)[0])
        torch.testing.assert_close(kept_rows[:, [0, 1, 2, 3, 5]], model.kept[0].predict_all_boxes(images)[0])
        assert not trained_rows[:, 5].any() and not kept_rows[:, [4, 6]].any()
        candidates = model.predict_candidates(images)
        expected = select_top_candidates(*model.predict_all_boxes(images).split([4, 3], 2), candidates.shape[1])
    assert set(candidates[candidates[..., 4] > 0][:, 5].tolist()) == {0, 1, 2}
    assert {tuple(row) for row in candidates[0].tolist() if row[4]} == {
        tuple(row) for row in expected[0].tolist() if row[4]
    }


def test_a_network_starts_from_the_one_with_its_exact_class_name():
    source = build_small_model([[0], [1], [2]], ("couch", "sofa", "cat"))
    model = build_small_model([[0], [1], [2]], ("dog", "couch", "sofa"))
    transfer_weights(model, source)
    for network, source_index in zip(model.networks, (2, 0, 1), strict=True):
        assert torch.equal(network.refiner.output.weight, source.networks[source_index].refiner.output.weight)


@pytest.mark.parametrize(
    ("class_map", "expected_classes"),
    [
        (["square=cube", "circle=", "triangle="], [("cube",), ("block",), ("circle", "square", "triangle")]),
        (["square=block", "circle=", "triangle="], [("block",), ("circle", "square", "triangle")]),
        (["square=block"], [("block", "circle", "triangle"), ("square",)]),
    ],
)
def test_a_second_extension_keeps_only_the_networks_that_it_needs(new_data, extended_run, class_map, expected_classes):
    dataset = remap_classes(read_dataset(new_data), class_map)
    request = ConfigRequest(None, {"init": extended_run.folder, "keep_classes": True})
    model, _ = build_initial_model(Partitions.from_dataset(dataset, "random"), request)
    assert [tuple(sorted(network.class_names)) for network in model.networks] == expected_classes


def test_fine_tuning_without_the_flag_starts_one_network(new_data, extended_run):
    partitions = Partitions.from_dataset(read_dataset(new_data), "random")
    model, _ = build_initial_model(partitions, ConfigRequest(None, {"init": extended_run.folder}))
    checkpoint = extended_run.model.checkpoint
    torch.testing.assert_close(model.state_dict(), checkpoint.build_model().kept[0].state_dict())
    assert has_all_classes(checkpoint, ["circle", "square"])
    assert not has_all_classes(checkpoint, ["circle", "block"])


def test_a_class_of_another_network_is_named_when_it_starts_untrained(new_data, extended_run, caplog):
    partitions = Partitions.from_dataset(remap_classes(read_dataset(new_data), ["square=block"]), "random")
    build_initial_model(partitions, ConfigRequest(None, {"init": extended_run.folder}))
    assert "so they start untrained: block\n" in caplog.text


def test_an_export_has_the_detections_of_both_networks(shapes, extended_run, tmp_path):
    detection.export(extended_run.folder, tmp_path / "model.onnx")
    expected, actual = (
        detection.evaluate(shapes, checkpoint=path, partition="all")
        for path in (extended_run.folder, tmp_path / "model.onnx")
    )
    assert actual["coco_ap"] == pytest.approx(expected["coco_ap"], abs=1e-3)
    assert detection.load(tmp_path / "model.onnx").threshold == extended_run.model.threshold


def test_a_listed_class_without_objects_is_kept(new_data, trained_run, caplog):
    dataset = read_dataset(new_data)
    dataset = replace(dataset, boxes=dataset.boxes[dataset.boxes.labels != dataset.class_names.index("circle")])
    partitions = Partitions.from_dataset(dataset, "random")
    model, _ = build_initial_model(partitions, ConfigRequest(None, {"init": trained_run.folder, "keep_classes": True}))
    assert [network.class_names for network in model.networks] == [("square", "triangle"), ("circle",)]
    assert "The dataset lists circle, but" in caplog.text


def test_a_new_pyramid_level_is_rejected(new_data):
    request = ConfigRequest(None, {"init": "strata-coco", "keep_classes": True, "finest_stride": 4})
    with pytest.raises(UserError, match="has finest_stride=8"):
        build_initial_model(Partitions.from_dataset(read_dataset(new_data), "random"), request)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "requires --init"), ({"init": "run", "arch": "yolov2"}, "only --arch strata, but this run has arch=yolov2")],
)
def test_invalid_combinations_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        make_config(None, options | {"keep_classes": True})
