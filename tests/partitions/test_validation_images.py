"""Which images a split may put in val and test: video frames, model-labelled files and merged data."""

import numpy as np
import pytest

import detection
from detection.api.data import open_dataset
from detection.data import read_dataset
from detection.data.formats.annotation_writers import MODEL_LABELED_MARK
from detection.data.model_labels import find_model_labeled_images
from detection.partitions.partitions import Partitions
from detection.partitions.splitting import choose_split, make_fold_ratios, make_split
from detection.utils.errors import UserError


def get_files(dataset, split):
    return {name: set(dataset.files[images].tolist()) for name, images in split.resolve(dataset).items()}


@pytest.mark.parametrize(
    "ratios", [{"train": 0.8, "val": 0.2}, {"train": 0.6, "val": 0.2, "test": 0.2}, make_fold_ratios(3)]
)
@pytest.mark.parametrize("name", ["frame_{:06}.jpg", "clip_mp4-{}_jpg.rf.0a.jpg"])
def test_one_video_is_cut_into_blocks_with_gaps(tmp_path, draw_scene, write_dataset, ratios, name):
    frames = {name.format(frame): draw_scene(0, (3 * frame, 40), side=30) for frame in range(50)}
    dataset = write_dataset(tmp_path, frames)
    split = make_split(dataset, ratios, "milp", 0)
    partition_by_file = {file: name for name, files in get_files(dataset, split).items() for file in files}
    timeline = [partition_by_file.get(file) for file in frames]
    assert set(timeline) == {*ratios, None}
    assert timeline.count(None) == len(split.gaps) <= 8
    assert all(len(set(timeline[start : start + 3]) - {None}) <= 1 for start in range(48))


def test_short_videos_stay_whole(tmp_path, draw_scene, write_dataset):
    frames = {f"v{video}/{frame}.jpg": draw_scene(video, (9 * frame, 40)) for video in range(10) for frame in range(5)}
    dataset = write_dataset(tmp_path, frames)
    files = get_files(dataset, choose_split(dataset, None, 0))
    assert [len(files[name]) for name in ("train", "val")] == [40, 10]
    assert len({file[:2] for file in files["val"]}) == 2


@pytest.mark.parametrize("is_fixed_camera", [False, True])
def test_unrelated_numbered_images_are_not_a_video(tmp_path, draw_scene, write_dataset, is_fixed_camera):
    positions = map(tuple, np.random.default_rng(0).integers(130, size=(30, 2)).tolist())
    images = {
        f"frame_{number}.jpg": draw_scene(0 if is_fixed_camera else number, xy) for number, xy in enumerate(positions)
    }
    split = choose_split(write_dataset(tmp_path, images), None, 0)
    assert ([len(keys) for keys in split.partitions.values()], split.notes) == ([24, 6], [])


@pytest.fixture
def mixed_dataset(tmp_path, draw_scene, write_dataset):
    """Each predefined partition has two model-labelled images, and eight others."""
    for index, name in enumerate(("train", "val", "test")):
        write_dataset(
            tmp_path / "data", {f"{name}/{name}{number}.jpg": draw_scene(10 * index + number) for number in range(8)}
        )
        images = {f"{name}/model{index}{number}.jpg": draw_scene(10 * index + number) for number in (8, 9)}
        dataset = write_dataset(tmp_path / "data", images, origin=MODEL_LABELED_MARK)
    return dataset


@pytest.mark.parametrize("choice", [None, "official", "milp", "random"])
def test_model_labels_are_only_trained_on(mixed_dataset, choice):
    split = choose_split(mixed_dataset, choice, 0)
    assert sum("model" in file for file in get_files(mixed_dataset, split)["train"]) == 6
    assert any("model-labelled" in note for note in split.notes)
    corrected = choose_split(mixed_dataset, choice, 0, labels_corrected=True)
    assert sum("model" in file for file in get_files(mixed_dataset, corrected)["test"]) == 2


def test_model_labels_alone_need_the_flag_which_a_split_file_keeps(tmp_path, draw_scene, write_dataset):
    dataset = write_dataset(
        tmp_path / "data", {f"{number}.jpg": draw_scene(number) for number in range(5)}, origin=MODEL_LABELED_MARK
    )
    with pytest.raises(UserError, match="--labels-corrected"):
        Partitions.from_dataset(dataset)
    detection.split(dataset.root, tmp_path / "split", labels_corrected=True)
    assert len(Partitions.from_dataset(dataset, str(tmp_path / "split")).val) == 1


@pytest.mark.parametrize("to", ["voc", "yolo", "coco"])
def test_the_mark_survives_conversion(tmp_path, draw_scene, write_dataset, to):
    write_dataset(
        tmp_path / "data", {f"{number}.jpg": draw_scene(number) for number in range(3)}, origin=MODEL_LABELED_MARK
    )
    detection.convert(tmp_path / "data", tmp_path / "out", to=to)
    assert find_model_labeled_images(read_dataset(tmp_path / "out")).tolist() == [True] * 3
    if to == "yolo":
        (tmp_path / "out/labels/train/1.txt").write_text("0 0.5 0.5 0.2 0.2\n")
        assert find_model_labeled_images(read_dataset(tmp_path / "out")).tolist() == [True, False, True]


def test_merged_data_without_partitions_is_split(tmp_path, draw_scene, write_dataset):
    predefined = write_dataset(
        tmp_path / "a", {f"{'train' if number < 8 else 'val'}/{number}.jpg": draw_scene(number) for number in range(10)}
    )
    write_dataset(
        tmp_path / "b", {f"new{number}.jpg": draw_scene(number) for number in range(10, 28)}, class_name="new"
    )
    write_dataset(
        tmp_path / "b", {f"rare{number}.jpg": draw_scene(number) for number in range(28, 30)}, class_name="rare"
    )
    dataset = open_dataset([tmp_path / "a", tmp_path / "b"])
    partitions = Partitions.from_dataset(dataset)
    assert partitions.val.count_boxes_per_class().tolist() == [2, 3, 1]
    assert partitions.train.count_boxes_per_class().tolist() == [8, 15, 1]
    assert set(predefined.files[predefined.partitions["val"]]) <= set(partitions.val.files)
    assert len(Partitions.from_dataset(dataset, "official").val) == 2


def test_data_merged_with_only_a_val_partition_is_all_trained_on(tmp_path, draw_scene, write_dataset):
    write_dataset(tmp_path / "photos", {f"{number}.jpg": draw_scene(number) for number in range(10)})
    write_dataset(tmp_path / "val", {f"{number}.jpg": draw_scene(number) for number in range(10, 12)})
    assert len(Partitions.from_dataset(open_dataset([tmp_path / "photos", tmp_path / "val"])).train) == 10
