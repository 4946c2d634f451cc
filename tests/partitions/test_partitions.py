import shutil
import zlib
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import detection
from detection.data import read_dataset
from detection.partitions.fingerprint import TrainingImageHashes, compute_content_signatures
from detection.partitions.manifest import Manifest
from detection.partitions.partitions import Partitions, select_evaluation_split
from detection.partitions.splitting import make_fold_ratios, make_split
from detection.utils.errors import UserError

XML = "<annotation>{}</annotation>"
OBJECT = "<object><name>{}</name><bndbox><xmin>2</xmin><ymin>2</ymin><xmax>6</xmax><ymax>6</ymax></bndbox></object>"


def write_voc(root, seed_by_file, get_classes=lambda file: "a"):
    """Write and read a VOC dataset with a noise image per file. Equal seeds give identical files."""
    for file, seed in seed_by_file.items():
        path = root / file
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)).save(path)
        path.with_suffix(".xml").write_text(XML.format("".join(map(OBJECT.format, get_classes(file)))))
    return read_dataset(root)


def write_numbered_images(root, count=20, **keywords):
    return write_voc(root, {f"p{number:02}.bmp": number for number in range(count)}, **keywords)


def get_files(dataset):
    return set(dataset.files.tolist())


def write_leaky_dataset(root, seed):
    """Return a dataset whose copies and patients span its partitions, and a function that gives a subset's groups."""
    rng = np.random.default_rng(seed)
    seed_by_file = {}
    group_keys = {}
    for image_index, partition in enumerate(rng.permutation(["train"] * 30 + ["val"] * 5 + ["test"] * 5)):
        patient, source_index, image_seed = rng.integers(90, size=3).tolist()
        file = (
            f"{partition}/p{patient}_{source_index % 2}_jpg.rf.{image_index}.bmp"
            if source_index < 45
            else f"{partition}/p{patient}_{image_index}.bmp"
        )
        seed_by_file[file] = image_seed
        group_keys[file] = {f"p{patient}", image_seed}
    for _ in seed_by_file:
        group_keys = {
            file: set().union(*(other for other in group_keys.values() if other & keys))
            for file, keys in group_keys.items()
        }
    return write_voc(root, seed_by_file), lambda subset: {frozenset(group_keys[file]) for file in get_files(subset)}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_no_group_leaks_in_any_run_or_cross_validation(tmp_path, seed):
    dataset, get_groups = write_leaky_dataset(tmp_path, seed)
    by_patient = {"group_by": r"^p\d+_"}
    seen_images = dataset.select_images(np.random.default_rng(seed).choice(len(dataset), 3, replace=False))
    seen = TrainingImageHashes(compute_content_signatures(seen_images))
    for choice in (None, "official", "greedy", "random"):
        for training_hashes in (None, seen):
            run = Partitions.from_dataset(dataset, choice, seed=seed, seen=training_hashes, **by_patient)
            assert get_groups(run.train)
            assert not get_groups(run.train) & (get_groups(run.val) | get_groups(run["test"]))
            assert not training_hashes or not get_groups(run.val) & get_groups(seen_images)
            assert get_files(Partitions.restore(dataset, run.split, run.fingerprint).train) == get_files(run.train)

    folds = make_split(dataset, make_fold_ratios(3), "greedy", seed, seen=seen.match_images(dataset), **by_patient)
    cross_validation = Partitions.from_dataset(dataset, folds)
    for fold in map(cross_validation.select_fold, cross_validation.folds):
        assert not get_groups(fold.val) & (get_groups(fold.train) | get_groups(seen_images))
        assert not get_groups(fold.dataset) & get_groups(cross_validation["test"])
    assert get_groups(cross_validation.select_refit().train) == get_groups(dataset) - get_groups(
        cross_validation["test"]
    )


def test_a_roboflow_copy_is_excluded_unless_group_by_is_none(tmp_path):
    dataset = write_voc(
        tmp_path,
        {"train/p_jpg.rf.1.bmp": 0, "train/q.bmp": 1, "train/r.bmp": 2, "val/p_jpg.rf.2.bmp": 3, "val/s.bmp": 2},
    )
    run = Partitions.from_dataset(dataset)
    ungrouped = Partitions.from_dataset(dataset, group_by="none")
    assert get_files(run.train) == {"train/q.bmp"}
    assert get_files(ungrouped.train) == {"train/q.bmp", "train/p_jpg.rf.1.bmp"}
    # Version 0.2 trained on the same images as `ungrouped`.
    with pytest.raises(UserError, match=r"removes leaks.*p_jpg\.rf\.1\.bmp.*--init"):
        Partitions.restore(dataset, Manifest(partitions=run.split.partitions), ungrouped.fingerprint)


def test_predefined_partitions_that_leak_completely_are_split_again(tmp_path):
    dataset = write_voc(tmp_path, {f"{name}/{number}.bmp": number for name in ("train", "val") for number in range(5)})
    run = Partitions.from_dataset(dataset).require_trainable()
    assert not {file[-5] for file in get_files(run.train)} & {file[-5] for file in get_files(run.val)}
    assert len(Partitions.from_dataset(dataset, "official").require_trainable().train) == 5


def test_a_saved_split_keeps_its_groups_and_leaks_without_their_table(tmp_path):
    dataset = write_voc(tmp_path / "data", {f"{'test' if n == 9 else 'train'}/{n}.bmp": n for n in range(10)})
    table = tmp_path / "groups.csv"
    table.write_text("image,group\n0,Anna\n9,anna\n")
    manifest = detection.split(tmp_path / "data", ratios=[0.8, 0.2], group_by=table).manifest
    manifest.write(tmp_path / "split.json")
    table.unlink()
    run = Partitions.from_dataset(dataset, str(tmp_path / "split.json"))
    assert (run.split.groups, run.split.leaks) == (manifest.groups, manifest.leaks)
    assert len(manifest.leaks) == 1
    assert "train/0.bmp" not in get_files(run.train)


@pytest.mark.parametrize("suffix", [".bmp", ".tif", ".png", ".jpg"])
def test_files_with_equal_name_and_size_are_distinguished(tmp_path, suffix):
    dataset = replace(
        write_numbered_images(tmp_path, 3), files=np.array([f"{directory}/1{suffix}" for directory in "abc"])
    )
    pixels = np.random.default_rng(0).integers(256, size=(300, 300, 3), dtype=np.uint8)
    for image_index in range(3):
        pixels[20:40, 20:40] = 255 * (image_index == 1)
        dataset.get_image_path(image_index).parent.mkdir()
        Image.fromarray(pixels).save(dataset.get_image_path(image_index))
    assert TrainingImageHashes(compute_content_signatures(dataset)[:1]).match_images(dataset).tolist() == [
        True,
        False,
        True,
    ]


def test_a_version_1_checkpoint_identifies_its_images_by_name_and_size(tmp_path):
    dataset = write_numbered_images(tmp_path, 3)
    name_signature = dataset.get_image_path(0).stat().st_size << 32 | zlib.crc32(b"p00.bmp")
    hashes = TrainingImageHashes([name_signature, compute_content_signatures(dataset)[2]])
    assert hashes.match_images(dataset).tolist() == [True, False, True]


def test_fine_tuning_on_the_same_data_validates_on_what_was_not_seen(tmp_path):
    dataset = write_numbered_images(tmp_path)
    first = Partitions.from_dataset(dataset, seed=1)
    second = Partitions.from_dataset(dataset, seed=2, seen=first.identify_training_images())
    assert get_files(second.val) == get_files(first.val) != get_files(Partitions.from_dataset(dataset, seed=2).val)
    with pytest.raises(UserError, match="trained on every image"):
        Partitions.from_dataset(dataset, seen=TrainingImageHashes(compute_content_signatures(dataset)))


def test_a_run_is_evaluated_on_its_own_split_without_deleted_images(tmp_path):
    run = Partitions.from_dataset(write_numbered_images(tmp_path / "data"))
    deleted_files = {run.train.files[0], run.val.files[0]}
    seen = run.identify_training_images()
    for file in deleted_files:
        (tmp_path / "data" / file).unlink()
        (tmp_path / "data" / file).with_suffix(".xml").unlink()
    moved = shutil.move(tmp_path / "data", tmp_path / "moved")
    scored = select_evaluation_split(read_dataset(moved), None, run.split, seen=seen)
    assert (scored.name, get_files(scored.dataset)) == ("val", get_files(run.val) - deleted_files)

    other = write_voc(tmp_path / "other", {f"p{number:02}.bmp": 100 + number for number in range(10)})
    assert select_evaluation_split(other, None, run.split, seen=seen).name == "all"


def test_validation_has_objects_wherever_the_data_allows(tmp_path):
    dataset = write_numbered_images(
        tmp_path, 10, get_classes=lambda file: {"p00.bmp": "a", "p01.bmp": "b"}.get(file, "")
    )
    for method in ("milp", "greedy", "random"):
        run = Partitions.from_dataset(dataset, method).require_trainable()
        assert (len(run.train.boxes), len(run.val.boxes), len(run.val) in (1, 2, 3)) == (1, 1, True)


def test_a_class_that_train_lacks_is_named(tmp_path):
    dataset = write_voc(tmp_path, {"train/1.bmp": 1, "val/2.bmp": 2}, lambda file: "ab" if "val" in file else "a")
    assert "train lacks the classes: b" in Partitions.from_dataset(dataset).split.notes


def test_a_size_deviation_caused_by_groups_is_reported(tmp_path):
    write_numbered_images(tmp_path)
    result = detection.split(tmp_path, group_by=r"p\d")
    assert [len(images) for images in result.partitions.values()] == [10, 10]
    assert any("differ from the ratios" in note for note in result.manifest.notes)
