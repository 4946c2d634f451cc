"""Recipes, option validation and the resolution of a run's configuration."""

import ast
import inspect
import re
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import detection
from detection.cli import parse_arguments
from detection.cli.options import PLANNED_OPTIONS, format_options_page
from detection.config import list_recipes, make_config
from detection.config.detectors import YoloConfig
from detection.training.configuration import ConfigRequest, resolve_config
from detection.training.crossval import build_search_request
from detection.utils.errors import UserError


@pytest.mark.parametrize("name", list_recipes())
def test_recipes_load_and_set_no_time_limit(name):
    assert make_config(name, {}).time_limit is None


def test_flags_override_the_file_and_the_file_the_defaults(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_bytes(b"\xef\xbb\xbflr: 1e-5\r\nbatch-size: 010\r\nepochs: 3\r\n")
    assert make_config(str(path), {"epochs": "7"}) == YoloConfig(lr=1e-5, batch_size=10, epochs=7)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "Did you mean 'epochs'"),
        ("opt: adam", "Choose from sgd, adamw"),
        ("img_size: 300", "multiple of 32"),
        ("lr: .nan", "lr cannot be '.nan'"),
        ("- lr", "option: value"),
        ("lr: [", "not valid YAML"),
        pytest.param("lr: " + "[" * 100_000, "", id="deep"),
        pytest.param(
            "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "", id="aliases"
        ),
    ],
)
def test_an_invalid_file_is_named_with_the_reason(tmp_path, text, message):
    path = tmp_path / "mine.yaml"
    path.write_text(text)
    with pytest.raises(UserError, match=f"mine.yaml.*{message}"):
        make_config(str(path), {})


@pytest.mark.parametrize("freeze", [{"freeze_backbone": True}, {"freeze_until": "8"}])
def test_random_weights_cannot_be_frozen(freeze):
    with pytest.raises(UserError, match="cannot be frozen"):
        make_config(None, {"pretrained_backbone": False, **freeze})


def test_a_recipe_trains_all_of_a_random_backbone():
    assert make_config("yolov2-fast", {}).frozen_stride > 0
    assert make_config("yolov2-fast", {"pretrained_backbone": False}).frozen_stride == 0


def test_a_yolo_option_with_the_default_detector_names_the_flag_to_pass():
    with pytest.raises(UserError, match="--arch yolov2"):
        make_config("fast", {"head_width": 64})
    assert ConfigRequest(None, {"arch": "yolov2"}).config == YoloConfig()


@pytest.mark.parametrize("recipe", ["fast", "accurate"])
def test_a_default_recipe_with_yolov2_is_rejected_but_a_stored_run_resumes(recipe):
    request = ConfigRequest(recipe, {"arch": "yolov2"})
    with pytest.raises(UserError, match=f"Pass --config yolov2-{recipe}"):
        resolve_config(request)
    stored_config = make_config(f"yolov2-{recipe}", {})
    assert resolve_config(request, stored_config=stored_config).config == stored_config


@pytest.mark.parametrize(
    ("stored_recipe", "recipe", "flags"),
    [
        ("yolov2-accurate", "accurate", {"arch": "yolov2"}),
        ("yolov2-fast", "fast", {}),
        ("yolov2-fast", None, {"arch": "yolov2"}),
        ("yolov2-demo", "demo", {}),
        (None, None, {"arch": "yolov2"}),
        ("demo", "demo", {}),
        ("fast", None, {}),
    ],
)
def test_a_started_search_keeps_its_recipe(tmp_path, monkeypatch, stored_recipe, recipe, flags):
    monkeypatch.setattr("detection.training.configuration.select_device", lambda _: SimpleNamespace(type="cuda"))
    stored_config = make_config(stored_recipe, {})
    (tmp_path / "candidate0-fold0").mkdir()
    (tmp_path / "candidate0-fold0/config.yaml").write_text(yaml.safe_dump(asdict(stored_config)))
    assert build_search_request(tmp_path, recipe, flags).config == stored_config


@pytest.mark.parametrize(("device_type", "expected"), [("cpu", "fast"), ("mps", "fast"), ("cuda", "accurate")])
def test_python_and_the_command_have_the_same_default_recipe(monkeypatch, device_type, expected):
    monkeypatch.setattr("detection.training.configuration.select_device", lambda _: SimpleNamespace(type=device_type))
    recipe = inspect.signature(detection.train).parameters["config"].default
    assert recipe == parse_arguments(["train", "DATA"]).config
    config = ConfigRequest(recipe, {}).config
    assert config == make_config(expected, {})
    assert config.arch == detection.Config.arch


def test_help_starts_with_ten_flags_and_shows_no_default_that_the_plan_replaces(capsys):
    with pytest.raises(SystemExit):
        parse_arguments(["train", "--help"])
    sections = capsys.readouterr().out.split("\n\n")
    first = next(section for section in sections if section.startswith("options:"))
    assert len(re.findall(r"^  -", first, re.M)) == 1 + 10  # with --help
    rules_directory = Path(__file__).parents[1] / "detection/training/autoconfig"
    source = "".join(path.read_text("utf-8") for path in rules_directory.glob("*.py"))
    calls = [
        node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "plan.choose"
    ]
    assert {keyword.arg for call in calls for keyword in call.keywords} == PLANNED_OPTIONS


def test_the_options_page_is_current():
    page = Path(__file__).parents[1] / "docs/options.md"
    assert page.read_text(encoding="utf-8") == format_options_page() + "\n", "run `make docs`"
