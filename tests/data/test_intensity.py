"""Images of any depth, sign and band count keep their contrast, and whatever is not read is reported."""

import logging
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import detection
from detection.data import read_dataset
from detection.data.checks import check_images
from detection.data.images import read_header, read_image, verify_image
from detection.data.intensity import IntensityWindow, fit_window
from detection.inference.checkpoint import Checkpoint

ROTATED_HEIC = Path(__file__).with_name("rotated.heic")  # 64 × 32, white at the top left, to be rotated clockwise
SIZE = (48, 32)


def make_scene(seed):
    """Return RGB values from 0 to 255 that fill that range."""
    return np.random.default_rng(seed).integers(256, size=(SIZE[1], SIZE[0], 3))


def write_labels(root, class_names="object"):
    (root / "classes.txt").write_text(class_names)
    for path in [path for path in root.rglob("*.*") if path.suffix != ".txt"]:
        path.with_suffix(".txt").write_text("0 0.5 0.5 0.5 0.5")
    return root


def write_png(path, values):
    cv2.imwrite(str(path.with_suffix(".png")), values[..., ::-1])


def write_tiff(path, values, **options):
    photometric = "rgb" if values.shape[2] == 3 else "minisblack"
    tifffile.imwrite(path.with_suffix(".tif"), values.squeeze(), photometric=photometric, compression="lzw", **options)


def write_planar_tiff(path, values):
    tifffile.imwrite(path.with_suffix(".tif"), values.transpose(2, 0, 1), photometric="minisblack", planarconfig=2)


@pytest.mark.parametrize(
    ("write_image", "dtype", "low", "step", "band_count"),
    [
        (write_png, np.uint16, 29_300, 1, 1),
        (write_png, np.uint16, 0, 16, 3),
        (write_png, np.uint16, 7_000, 1, 3),
        (write_tiff, np.int8, -128, 1, 1),
        (write_tiff, np.int16, -1_000, 4, 1),
        (write_tiff, np.uint16, 0, 4, 3),
        (write_tiff, np.uint32, 2**31, 1, 1),
        (write_tiff, np.float32, -25, 0.09, 1),
        (write_tiff, np.float64, 0, 1e-9, 3),
        (write_planar_tiff, np.int16, -100, 1, 3),
    ],
)
def test_every_sample_type_decodes_to_the_8_bit_scene(tmp_path, write_image, dtype, low, step, band_count):
    scenes = [make_scene(seed)[..., :band_count] for seed in range(3)]
    for index, scene in enumerate(scenes):
        write_image(tmp_path / str(index), (low + step * scene).astype(dtype))
    dataset = check_images(read_dataset(write_labels(tmp_path)))
    assert dataset.issues == ()
    for index, scene in enumerate(scenes):
        np.testing.assert_array_equal(dataset.load_image(index), np.broadcast_to(scene, (*SIZE[::-1], 3)))


@pytest.mark.parametrize(("outlier", "count"), [(65_535, 1), (-9_999, 500), (np.nan, 500), (np.inf, 5), (-3e38, 500)])
def test_hot_pixels_and_no_data_values_do_not_widen_the_window(outlier, count):
    values = make_scene(0).astype(np.float32)
    values.flat[:count] = outlier
    assert fit_window([values]) == IntensityWindow(0, 255)


def test_small_bright_object_stays_brighter_than_the_background():
    values = np.random.default_rng(0).integers(1_000, 1_100, size=(200, 200, 1))
    values[:3, :3] = np.arange(5_000, 5_900, 100).reshape(3, 3, 1)
    scaled = fit_window([values]).apply(values)
    assert scaled[:3, :3].min() == 255
    assert 180 < scaled[3:].max() < 220


def test_window_is_fitted_to_training_images_and_outliers_are_reported(tmp_path):
    for name, low in (("train", 1_000), ("val", 30_000)):
        (tmp_path / name).mkdir()
        write_png(tmp_path / name / name, (low + make_scene(0)).astype(np.uint16))
    dataset = check_images(read_dataset(write_labels(tmp_path)))
    assert dataset.scaling == IntensityWindow(1_000, 1_255)
    assert [(issue.file, "30255" in issue.detail) for issue in dataset.issues] == [("val/val.png", True)]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_tiff_orientation_matches_pillow(tmp_path, orientation):
    scene = make_scene(0)
    write_tiff(tmp_path / "a", scene.astype(np.uint16), extratags=[(274, "H", 1, orientation)])
    image = Image.fromarray(scene.astype(np.uint8))
    image.getexif()[274] = orientation
    expected = ImageOps.exif_transpose(image)
    assert read_header(tmp_path / "a.tif").upright_size == expected.size
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif", expected.size), expected)


@pytest.mark.parametrize("gray", [0, 255])
def test_content_only_in_the_alpha_channel_is_visible(tmp_path, gray):
    image = Image.new("RGBA", (2, 1), (gray, gray, gray, 10))
    image.putpixel((0, 0), (gray, gray, gray, 255))
    image.save(tmp_path / "a.png")
    expected = Image.alpha_composite(Image.new("RGBA", (2, 1), (255 - gray,) * 3), image).convert("RGB")
    np.testing.assert_array_equal(read_image(tmp_path / "a.png", (2, 1)), expected)


def test_ignored_bands_pages_and_frames_are_reported_per_file(tmp_path, trained_run, caplog):
    bands = np.dstack([make_scene(0), make_scene(1)]).astype(np.uint8)
    write_tiff(tmp_path / "bands", bands, planarconfig="contig")
    pages = [Image.fromarray(band) for band in bands.transpose(2, 0, 1)]
    pages[0].save(tmp_path / "pages.tif", save_all=True, append_images=pages[1:3])
    pages[0].save(tmp_path / "frames.gif", save_all=True, append_images=pages[1:2])
    with tifffile.TiffWriter(tmp_path / "overviews.tif") as writer:
        writer.write(bands[..., 0])
        writer.write(bands[::2, ::2, 0], subfiletype=1)
    dataset = check_images(read_dataset(write_labels(tmp_path)))
    expected = {"bands.tif": "3 of 6 bands", "pages.tif": "2 of 3 pages", "frames.gif": "1 of 2 frames"}
    assert {issue.file: issue.action.removesuffix(" ignored") for issue in dataset.issues} == expected
    np.testing.assert_array_equal(read_image(tmp_path / "bands.tif", SIZE), bands[..., :3])
    with caplog.at_level(logging.WARNING, "detection"):
        trained_run.model.predict(tmp_path / "pages.tif")
    assert "pages.tif: 2 of 3 pages ignored" in caplog.text


def test_truncated_16_bit_image_is_rejected(tmp_path):
    for write_image in (write_png, write_tiff):
        write_image(tmp_path / "a", make_scene(0).astype(np.uint16))
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        with pytest.raises(OSError, match=r"truncated|corrupt"):
            verify_image(path)


def test_heic_is_read_upright_and_skipped_if_converted(tmp_path):
    for name in ("a.HEIC", "b.heic"):
        shutil.copy(ROTATED_HEIC, tmp_path / name)
    Image.new("RGB", (32, 64)).save(tmp_path / "b.jpg")
    dataset = check_images(read_dataset(write_labels(tmp_path)))
    assert sorted(dataset.files) == ["a.HEIC", "b.jpg"]
    expected = np.zeros((64, 32), bool)
    expected[:16, 24:] = True
    np.testing.assert_array_equal(dataset.load_image(dataset.files.tolist().index("a.HEIC"))[..., 0] > 127, expected)


def test_predict_reports_an_unsupported_image_format(tmp_path, trained_run, stratadet):
    Image.new("RGB", SIZE).save(tmp_path / "a.png")
    Image.new("RGB", SIZE).save(tmp_path / "b.ppm")
    assert "the format .ppm is not supported" in stratadet("predict", trained_run.folder, tmp_path, status=1)


@pytest.mark.slow
def test_run_stores_its_window_and_predicts_with_it(tmp_path, minimal_options, caplog):
    root = tmp_path / "data"
    root.mkdir()
    for index in range(6):
        write_png(root / str(index), (5_000 + make_scene(index)).astype(np.uint16))
    run = detection.train(write_labels(root), out=tmp_path / "run", **minimal_options)
    assert Checkpoint.load(run.folder).scaling == IntensityWindow(5_000, 5_255)
    dim_scene = make_scene(9) // 2  # a window fitted to this image alone would brighten it
    write_png(tmp_path / "dim", (5_000 + dim_scene).astype(np.uint16))
    expected = run.model.predict(dim_scene.astype(np.uint8), 0)
    assert len(expected)
    with Image.open(tmp_path / "dim.png") as image:
        for source in (tmp_path / "dim.png", image):
            np.testing.assert_array_equal(run.model.predict(source, 0).scores, expected.scores)
    write_png(tmp_path / "outside", dim_scene.astype(np.uint16))
    with caplog.at_level(logging.WARNING, "detection"):
        run.model.predict(tmp_path / "outside.png")
    assert "window from 5000 to 5255" in caplog.text
