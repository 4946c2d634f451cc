import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import detection
from detection.reporting import text_rendering
from detection.reporting.image_grid import CAPTION_HEIGHT, CELL_GAP, GridCell, save_annotated_image, save_image_grid

MINIMAL_YOLOV2_FLAGS = ["--config", "yolov2-demo", "--img-size", 64, "--device", "cpu"]


@pytest.fixture
def data_directory(shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(shapes, tmp_path / "data")


def get_timestamps(root):
    """Include directories, whose times change even if a file is created and then removed."""
    return {path: (path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in (root, *root.rglob("*"))}


def test_check_counts_usable_data_and_reports_the_rest(data_directory, stratadet, tmp_path):
    truncated_image = data_directory / "JPEGImages/synthetic_00003.jpg"
    truncated_image.write_bytes(truncated_image.read_bytes()[:900])
    annotations = [
        path.read_text() for path in data_directory.glob("Annotations/*") if path.stem != truncated_image.stem
    ]
    output = stratadet("check", data_directory, "--json", "out/check.json")
    counts = json.loads((tmp_path / "out/check.json").read_text())
    assert counts["classes"] == {name: "".join(annotations).count(name) for name in ("circle", "square", "triangle")}
    assert (counts["images"], counts["boxes"]) == (39, sum(counts["classes"].values()))
    assert {name: partition["images"] for name, partition in counts["partitions"].items()} == {"train": 31, "test": 8}
    assert [(issue["file"], issue["action"]) for issue in counts["problems"]] == [
        (f"JPEGImages/{truncated_image.name}", "left out")
    ]
    assert truncated_image.name in output
    assert (tmp_path / "out/data-samples-1.jpg").is_file()


@pytest.mark.slow
def test_check_fails_with_the_training_error_and_still_counts(data_directory, stratadet, tmp_path):
    shutil.rmtree(data_directory / "JPEGImages")
    error_message = stratadet("check", data_directory, "--json", "check.json", status=1).splitlines()[-1]
    assert error_message == stratadet("train", data_directory, *MINIMAL_YOLOV2_FLAGS, status=1).splitlines()[-1]
    assert json.loads((tmp_path / "check.json").read_text())["images"] == 40


@pytest.mark.slow
def test_check_does_not_import_torch(data_directory):
    script = "import sys; from detection.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, "check", data_directory], check=True, capture_output=True)


@pytest.mark.slow
def test_commands_do_not_write_into_the_dataset(data_directory, stratadet, monkeypatch):
    before = get_timestamps(data_directory)
    stratadet("train", data_directory, *MINIMAL_YOLOV2_FLAGS, "--epochs", 1, "--out", "run")
    stratadet("train", data_directory, *MINIMAL_YOLOV2_FLAGS, "--show-samples", "--out", "look")
    assert "never written to" in stratadet("check", data_directory, "--sheet", data_directory / "a.jpg", status=1)
    monkeypatch.chdir(data_directory)
    assert "No sheet" in stratadet("check", ".")
    assert get_timestamps(data_directory) == before
    assert [path.name for path in (data_directory.parent / "look").iterdir()] == ["samples.jpg"]


@pytest.mark.slow
def test_check_setup_reports_whether_it_overfits_a_batch(data_directory, stratadet, monkeypatch):
    assert "The setup works" in stratadet("train", data_directory, *MINIMAL_YOLOV2_FLAGS, "--check-setup")
    monkeypatch.setattr("detection.training.setup_check.MAX_STEPS", 20)
    assert "did not overfit" in stratadet(
        "train", data_directory, *MINIMAL_YOLOV2_FLAGS, "--check-setup", "--lr", 1e-9, status=1
    )


@pytest.mark.parametrize("name", ["<b>x</b>", "=1+1", "$a_b^$", "../x", "two\nlines", "{0}"])
def test_image_grid_draws_the_box_for_any_class_name(tmp_path, name):
    cell = GridCell(np.zeros((50, 100, 3), np.uint8), np.array([[0.25, 0.5, 0.75, 1.2]]), np.array([0]), name)
    save_image_grid([cell], [name], tmp_path / "sheet.png")
    assert [path.name for path in tmp_path.iterdir()] == ["sheet.png"]
    row = np.asarray(Image.open(tmp_path / "sheet.png"))[CAPTION_HEIGHT + 180, CELL_GAP // 2 :][:400]
    assert np.flatnonzero(row.any(1)).tolist() == [99, 100, 298, 299]


@pytest.mark.slow
def test_no_default_output_is_written_beside_an_annotation_file(stratadet, shapes, tmp_path, monkeypatch):
    for index, stem in enumerate("abcd"):
        (tmp_path / f"{stem}.jpg").write_bytes(next(shapes.rglob(f"*0{index}.jpg")).read_bytes())
        (tmp_path / f"{stem}.txt").write_text("0 .5 .5 .2 .2")
    (tmp_path / "data.yaml").write_text("names: [dog]")
    monkeypatch.chdir(tmp_path)
    stratadet("check", "data.yaml")
    assert "--out" in stratadet("train", "data.yaml", "--config", "demo", status=1)
    assert not (tmp_path / "runs").exists()


def test_check_reports_every_invalid_file_and_counts_the_others(data_directory, tmp_path):
    invalid_files = [f"Annotations/synthetic_0000{number}.xml" for number in (1, 4, 7)]
    for file in invalid_files:
        (data_directory / file).write_text("<annotation><object>")
    result = detection.check(data_directory, json="check.json")
    assert (result["images"], [issue["file"] for issue in result["problems"]]) == (37, invalid_files)
    assert all(file in result["refusal"] for file in invalid_files)
    assert json.loads((tmp_path / "check.json").read_text()) == result


def test_character_uses_a_fallback_font_or_its_escape_code(monkeypatch, request):
    from matplotlib import get_data_path

    def render_with_fonts(text, *fonts):
        monkeypatch.setattr(
            text_rendering, "_list_system_fonts", lambda: [f"{get_data_path()}/fonts/ttf/{font}" for font in fonts]
        )
        text_rendering._find_font.cache_clear()
        return text_rendering.render_text.__wrapped__(text, 12)

    request.addfinalizer(text_rendering._find_font.cache_clear)
    character = "\u210a"  # in STIX, but not in DejaVu Sans
    assert render_with_fonts(character).tobytes() == render_with_fonts("\\u210a").tobytes()
    assert 0 < render_with_fonts(character, "STIXGeneral.ttf", "STIXGeneralItalic.ttf").getbbox()[2] < 16


@pytest.mark.parametrize(("side", "expected_side"), [(16, 128), (640, 640), (2560, 2560)])
def test_caption_scales_with_the_image_size(tmp_path, side, expected_side):
    path = tmp_path / "drawn.png"
    save_annotated_image(
        np.zeros((side, side, 3), np.uint8), np.array([[0.1, 0.5, 0.9, 0.9]]), np.array([0]), ["dog"], path
    )
    image = Image.open(path)
    assert image.size == (expected_side, expected_side)
    assert 0.02 < 0.5 - image.getbbox()[1] / expected_side < 0.2
