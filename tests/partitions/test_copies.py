import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import detection
from detection.data import read_dataset
from detection.inference.checkpoint import Checkpoint
from detection.inference.provenance import ExportedProvenance
from detection.partitions import cache, hashes, thumbnails
from detection.partitions.copies import find_copies
from detection.partitions.fingerprint import TrainingImageHashes
from detection.partitions.groups import compute_group_ids
from detection.partitions.manifest import Manifest
from detection.partitions.partitions import Partitions
from detection.partitions.splitting import make_fold_ratios, make_split

SIZES = ((100, 75), (137, 103), (200, 150), (400, 300), (128, 128))


@pytest.fixture
def leaky_dataset(tmp_path, draw_scene, write_dataset):
    """Train has ten unique images, and a copy of each validation image at another size and quality."""
    root = tmp_path / "data"
    write_dataset(root, {f"{'val' if seed < 5 else 'train'}/unique{seed}.png": draw_scene(seed) for seed in range(15)})
    copies = {f"train/copy{seed}.jpg": draw_scene(seed).resize(size) for seed, size in enumerate(SIZES)}
    return write_dataset(root, copies, quality=50)


def test_copies_of_validation_images_are_not_trained_on(leaky_dataset):
    assert set(Partitions.from_dataset(leaky_dataset).train.files) == {
        f"train/unique{seed}.png" for seed in range(5, 15)
    }
    assert len(Partitions.from_dataset(leaky_dataset, group_by="none").train) == 15


def test_folds_keep_copies_together(leaky_dataset):
    for images in make_split(leaky_dataset, make_fold_ratios(3), "random", 0).resolve(leaky_dataset).values():
        files = set(leaky_dataset.files[images])
        assert all((f"val/unique{seed}.png" in files) == (f"train/copy{seed}.jpg" in files) for seed in range(5))


def test_convert_excludes_copies_from_train(leaky_dataset, tmp_path, stratadet):
    assert "LEAK: 5 images of val" in stratadet("convert", leaky_dataset.root, "--to", "yolo", "--out", tmp_path / "a")
    assert {path.stem for path in (tmp_path / "a/images/train").iterdir()} == {f"unique{seed}" for seed in range(5, 15)}


@pytest.mark.parametrize("groups", [None, []])
def test_a_stored_split_resumes_with_the_copies_that_it_had(leaky_dataset, groups):
    original = Partitions.from_dataset(leaky_dataset, group_by="none")
    stored = Manifest(partitions=original.split.partitions, groups=groups)
    assert len(Partitions.restore(leaky_dataset, stored, original.fingerprint).train) == 15


def test_a_copy_is_found_among_frames_of_a_fixed_camera(tmp_path, draw_scene, write_dataset):
    frames = {f"{index:02}.jpg": draw_scene(0, (10 + 4 * index, 40), side=6) for index in range(40)}
    dataset = write_dataset(tmp_path, frames | {"copy.jpg": frames["17.jpg"].resize((150, 112))})
    assert [dataset.files[pair].tolist() for pair in find_copies(dataset)] == [["17.jpg", "copy.jpg"]]


@pytest.mark.slow
def test_a_gradual_change_is_not_one_chain_of_copies(tmp_path, draw_scene, write_dataset):
    first = draw_scene(0)
    last = draw_scene(0, (50, 50))
    dataset = write_dataset(tmp_path, {f"{step:02}.png": Image.blend(first, last, step / 59) for step in range(60)})
    assert np.bincount(compute_group_ids(find_copies(dataset), 60)).max() < 20


def test_blank_and_noise_images_are_not_copies(tmp_path, write_dataset):
    rng = np.random.default_rng(0)
    images = {f"blank{level}.png": Image.new("L", (64, 48), level) for level in range(3)}
    images |= {
        f"noise{side}.png": Image.fromarray(rng.integers(256, size=(side, 400), dtype=np.uint8)) for side in (400, 410)
    }
    assert find_copies(write_dataset(tmp_path, images)) == []


def test_a_copy_may_apply_or_lose_the_exif_orientation(tmp_path, draw_scene, write_dataset):
    tagged = draw_scene(0)
    tagged.getexif()[0x0112] = 6
    images = {"a.jpg": tagged, "b.jpg": ImageOps.exif_transpose(tagged), "c.png": draw_scene(0), "d.jpg": draw_scene(1)}
    assert compute_group_ids(find_copies(write_dataset(tmp_path, images)), 4).tolist() == [0, 0, 0, 1]


def test_the_cache_avoids_decoding_and_detects_an_edit(
    tmp_path, draw_scene, write_dataset, cache_directory, monkeypatch
):
    monkeypatch.setattr(cache, "MIN_SECONDS", 0)
    monkeypatch.setattr(thumbnails, "TIMESTAMP_RESOLUTION_NS", 0)
    dataset = write_dataset(tmp_path, {f"{seed}.bmp": draw_scene(seed) for seed in range(4)})
    dataset_files = sorted(tmp_path.rglob("*"))
    assert find_copies(dataset) == []
    decoded = []
    read_reduced = thumbnails.read_reduced
    monkeypatch.setattr(thumbnails, "read_reduced", lambda path, size: decoded.append(path) or read_reduced(path, size))
    assert find_copies(dataset) == decoded == []

    status = dataset.get_image_path(3).stat()
    draw_scene(1).save(dataset.get_image_path(3))
    os.utime(dataset.get_image_path(3), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert find_copies(dataset) == [[1, 3]]
    assert decoded == [str(dataset.get_image_path(3))]
    for path in cache_directory.rglob("*.npz"):
        path.write_bytes(path.read_bytes()[:100])
    assert find_copies(dataset) == [[1, 3]]
    assert sorted(tmp_path.rglob("*")) == dataset_files


def test_the_search_of_a_subset_keeps_the_cached_search_of_the_dataset(
    tmp_path, draw_scene, write_dataset, cache_directory, monkeypatch
):
    monkeypatch.setattr(cache, "MIN_SECONDS", 0)
    monkeypatch.setattr(thumbnails, "TIMESTAMP_RESOLUTION_NS", 0)
    dataset = write_dataset(tmp_path, {f"{index}.bmp": draw_scene(index % 3) for index in range(4)})
    assert find_copies(dataset) == [[0, 3]]
    assert find_copies(dataset.select_images(np.arange(3))) == []
    monkeypatch.delattr("detection.partitions.copies._search_copies")
    assert find_copies(dataset) == [[0, 3]]


def test_the_hash_index_agrees_with_comparing_all_pairs():
    rng = np.random.default_rng(0)
    stored_bits = rng.integers(2, size=(50, 128)).astype(bool)
    bits = stored_bits[rng.integers(50, size=500)] ^ (rng.random((500, 128)) < 0.1)
    expected = (bits[:, None] != stored_bits).sum(axis=2).min(axis=1) <= hashes.MAX_DISTANCE
    assert 100 < expected.sum() < 400
    queries, stored = (np.packbits(array, axis=1).view(np.int64) for array in (bits, stored_bits))
    assert hashes.has_neighbor(queries, stored).tolist() == expected.tolist()


def test_stored_hashes_match_copies_and_no_new_frame(tmp_path, draw_scene, write_dataset):
    images = {f"photo{seed}.jpg": draw_scene(seed).resize((256, 256)) for seed in range(1, 6)}
    images |= {f"frame{index}.jpg": draw_scene(0, (10 * index, 40), side=4) for index in range(1, 5)}
    stored = hashes.compute_stored_hashes(write_dataset(tmp_path / "a", images))
    assert stored.nbytes == 5 * 16
    images = {f"{seed}.jpg": draw_scene(seed) for seed in range(4, 9)} | {"new.jpg": draw_scene(0, (90, 90), side=4)}
    other = write_dataset(tmp_path / "b", images, quality=50)
    assert other.files[hashes.match_stored_hashes(other, stored)].tolist() == ["4.jpg", "5.jpg"]


def test_a_held_out_frame_never_counts_as_trained_on(tmp_path, draw_scene, write_dataset):
    images = {"train/a.jpg": draw_scene(0, (20, 20), side=4), "val/b.jpg": draw_scene(0, (90, 90), side=4)}
    partitions = Partitions.from_dataset(write_dataset(tmp_path, images))
    assert TrainingImageHashes.from_dataset(partitions.train).match_images(partitions.val).all()
    assert not partitions.identify_training_images().match_images(partitions.val).any()


def test_group_names_count_only_in_related_data(tmp_path, draw_scene, write_dataset):
    training_dataset = write_dataset(tmp_path / "a", {"p1_x_jpg.rf.1.jpg": draw_scene(0), "p2_x.jpg": draw_scene(1)})
    files = ("p1_x_jpg.rf.2.jpg", "p2_y.jpg", "p3_x.jpg")
    other = write_dataset(tmp_path / "b", {file: draw_scene(5 + index) for index, file in enumerate(files)})
    assert TrainingImageHashes.from_dataset(training_dataset).match_images(other).tolist() == [True, False, False]
    assert TrainingImageHashes.from_dataset(training_dataset, r"^p\d").match_images(other).tolist() == [
        True,
        True,
        False,
    ]
    assert (
        not TrainingImageHashes.from_dataset(training_dataset, r"^p\d")
        .match_images(replace(other, class_names=("b",)))
        .any()
    )


@pytest.mark.slow
def test_a_checkpoint_and_its_export_recognize_copies_and_groups(tmp_path, draw_scene, write_dataset, minimal_options):
    images = {f"{'train' if seed < 4 else 'val'}/p{seed}_jpg.rf.0.jpg": draw_scene(seed) for seed in range(6)}
    write_dataset(tmp_path / "first", images)
    first = detection.train(tmp_path / "first", out=tmp_path / "run", **minimal_options)
    images = {"val/p0_jpg.rf.1.jpg": ImageOps.mirror(draw_scene(0)), "val/q.jpg": draw_scene(1).resize((150, 150))}
    write_dataset(tmp_path / "second", images | {"train/new.jpg": draw_scene(10), "val/r.jpg": draw_scene(11)})
    second = detection.train(tmp_path / "second", out=tmp_path / "next", init=first.folder, **minimal_options)
    assert Checkpoint.load(second.folder).split.partitions["val"] == ["r"]

    checkpoint = Checkpoint.load(first.folder)
    exported = ExportedProvenance.unpack(checkpoint.pack(), has_explicit_threshold=False)
    dataset = read_dataset(tmp_path / "second")
    for provenance in (checkpoint, exported):
        assert set(dataset.files[provenance.training_image_hashes.match_images(dataset)]) == set(images)
    assert torch.isin(checkpoint.trained_on_hashes, Checkpoint.load(second.folder).trained_on_hashes).all()
