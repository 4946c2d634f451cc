import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from detection.data import read_dataset
from detection.data.checks import check_images
from detection.data.images import EXIF_ORIENTATION, ImageHeader, read_header, read_image
from detection.utils.errors import UserError

RED = (200, 30, 60)


def encode_image(image, format, orientation=None):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = orientation or 1
    file = io.BytesIO()
    image.save(file, format, quality=100, **{"exif": exif} if orientation else {})
    return file.getvalue()


def make_marked_image():
    """Return a black 64 × 32 image with a white top-left corner."""
    image = Image.new("RGB", (64, 32))
    image.paste("white", (0, 0, 16, 8))
    return image


def make_voc_xml(size, box):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*np.add(box, [1, 1, 0, 0]))
    size_element = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation>{size_element}<object><name>x</name><bndbox>{corners}</bndbox></object></annotation>"


@pytest.mark.parametrize(
    ("image", "format", "color"),
    [
        (Image.new("L", (8, 4), 90), "JPEG", (90, 90, 90)),
        (Image.new("1", (8, 4), 1), "PNG", (255, 255, 255)),
        (Image.new("I;16", (8, 4), 90 * 257), "PNG", (90, 90, 90)),
        (Image.new("I;16", (8, 4), 90 * 16), "TIFF", (90, 90, 90)),
        (Image.new("F", (8, 4), 0.5), "TIFF", (128, 128, 128)),
        (Image.new("RGB", (8, 4), RED), "JPEG", RED),
        (Image.new("RGB", (8, 4), RED).convert("CMYK"), "JPEG", RED),
        (Image.new("RGB", (8, 4), RED).quantize(), "PNG", RED),
        (Image.new("RGBA", (8, 4), (*RED, 200)), "PNG", RED),
        (Image.new("LA", (8, 4), (90, 255)), "PNG", (90, 90, 90)),
    ],
)
def test_every_image_mode_decodes_to_rgb(write_dataset, image, format, color):
    rgb = read_image(write_dataset({"é.jpg": encode_image(image, format)}) / "é.jpg", (8, 4))
    assert (rgb.shape, rgb.dtype) == ((4, 8, 3), np.uint8)
    np.testing.assert_allclose(rgb[2, 3], color, atol=2)


def test_black_drawing_on_transparent_background_stays_visible(write_dataset):
    image = Image.new("RGBA", (2, 1))
    image.putpixel((0, 0), (0, 0, 0, 255))
    assert read_image(write_dataset({"a.png": encode_image(image, "PNG")}) / "a.png", (2, 1))[0, :, 0].tolist() == [
        0,
        255,
    ]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(write_dataset, format, orientation):
    path = write_dataset({"a.jpg": encode_image(make_marked_image(), format, orientation)}) / "a.jpg"
    with Image.open(io.BytesIO(encode_image(make_marked_image(), "PNG", orientation))) as lossless:
        expected = np.asarray(ImageOps.exif_transpose(lossless))
    assert read_header(path).upright_size == expected.shape[1::-1]
    assert np.array_equal(read_image(path, read_header(path).upright_size) > 127, expected > 127)


@pytest.mark.parametrize(
    ("declared_size", "box"),
    [((64, 32), (0, 0, 16, 8)), ((32, 64), (24, 0, 32, 16)), ((0, 0), (24, 0, 32, 16)), ((128, 64), (0, 0, 32, 16))],
)
def test_boxes_cover_the_object_whether_or_not_the_tool_applied_exif(write_dataset, declared_size, box):
    dataset = check_images(
        read_dataset(
            write_dataset(
                {"a.jpg": encode_image(make_marked_image(), "JPEG", 6), "a.xml": make_voc_xml(declared_size, box)}
            )
        )
    )
    rgb = read_image(dataset.get_image_path(0), tuple(dataset.sizes[0]))
    left, top, right, bottom = (dataset.boxes.xyxy[0] * np.tile(rgb.shape[1::-1] / dataset.sizes[0], 2)).astype(int)
    assert rgb[top:bottom, left:right].min() > 200
    assert (right - left) * (bottom - top) == 16 * 8


@pytest.mark.parametrize(
    ("declared_size", "box", "expected_sizes"),
    [
        ((128, 64), (0, 0, 32, 16), [[128, 64]]),  # resized after labeling
        ((16, 16), (0, 0, 60, 30), [[64, 32]]),  # a placeholder
        ((32, 64), (0, 0, 60, 30), [[64, 32]]),  # width and height swapped
        ((32, 64), (0, 0, 30, 60), []),  # rotated after labeling, in an unknown direction
    ],
)
def test_wrong_declared_size_is_reported(write_dataset, declared_size, box, expected_sizes):
    dataset = check_images(read_dataset(write_dataset({"a.jpg": (64, 32), "a.xml": make_voc_xml(declared_size, box)})))
    assert [issue.kind for issue in dataset.issues] == ["declared size differs from the image"]
    assert dataset.sizes.tolist() == expected_sizes


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "TIFF", "WEBP"])
def test_truncated_and_missing_images_are_reported_and_skipped(write_dataset, format):
    original = encode_image(Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 64, 3), np.uint8)), format)
    images = {"cut.jpg": original[: len(original) * 3 // 4], "empty.jpg": b"", "padded.jpg": original + b"trailer"}
    labels = {f"{stem}.xml": make_voc_xml((64, 32), (0, 0, 9, 9)) for stem in ("cut", "empty", "lost", "padded")}
    dataset = check_images(read_dataset(write_dataset(images | labels)))
    assert dataset.get_image_keys() == ["padded"]
    assert [issue.file for issue in dataset.issues] == ["cut.jpg", "empty.jpg", "lost.jpg"]


def test_large_jpeg_is_decoded_at_reduced_scale(write_dataset):
    path = write_dataset({"a.jpg": encode_image(Image.new("RGB", (800, 400), RED), "JPEG", 6)}) / "a.jpg"
    shapes = [read_image(path, (400, 800), side).shape[:2] for side in (None, 500, 101, 100, 10)]
    assert shapes == [(800, 400), (800, 400), (400, 200), (200, 100), (100, 50)]
    np.testing.assert_allclose(read_image(path, (400, 800), 10)[5, 5], RED, atol=2)


@pytest.mark.parametrize(
    ("orientation", "evidence", "expected"),
    [
        (6, {}, False),
        (6, {"declared_size": (128, 64)}, True),
        (6, {"declared_size": (32, 64)}, False),
        (3, {"declared_size": (64, 32)}, False),
        (6, {"box_extent": np.array([60, 30])}, True),
        (6, {"box_extent": np.array([30, 30])}, False),
        (6, {"declared_size": (32, 64), "box_extent": np.array([60, 30])}, False),
        (6, {"declared_size": (64, 32), "exif": "apply"}, False),
        (3, {"exif": "ignore"}, True),
    ],
)
def test_exif_decision_uses_option_then_declared_size_then_boxes(orientation, evidence, expected):
    assert ImageHeader((64, 32), orientation).is_labeled_as_stored(**evidence) == expected


def test_oversized_image_is_rejected_from_its_header(write_dataset):
    header = bytearray(encode_image(make_marked_image(), "BMP"))
    header[18:26] = np.array([20_000, 20_000], "<i4").tobytes()
    with pytest.raises(UserError, match=r"a\.bmp \(20000 × 20000\) exceeds the limit"):
        check_images(read_dataset(write_dataset({"a.bmp": bytes(header), "a.xml": make_voc_xml((0, 0), (0, 0, 9, 9))})))
