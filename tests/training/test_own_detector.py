"""Training a custom `Detector`."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import detection
from detection.config import DETECTORS, make_config
from detection.data.synthetic import write_shapes
from detection.models.detector import ParameterGroup
from detection.training.optimizers import build_optimizer
from tests.processes import run_script

PYTHON_MANUAL = (Path(__file__).parents[2] / "docs/python.md").read_text(encoding="utf-8")
pytestmark = [pytest.mark.usefixtures("isolated_registry"), pytest.mark.slow]
SHORT_RUN = {"img_size": 64, "batch_size": 8, "epochs": 2, "device": "cpu"}
RESUME_SCRIPT = """
import detection
try:
    detection.load("run")
except detection.UserError as error:
    assert "import the file that registers it" in str(error)
    import cells
    run = detection.train("data", out="run", resume=True)
    with open("results.txt", "w") as file:
        print(run.config.width, len(run.history), detection.evaluate("data", checkpoint="run")["voc_map"], file=file)
"""


class OneBox(detection.Detector):
    """A detector whose `forward` takes floats, and which changes a buffer during training."""

    def __init__(self, config=None, class_names=(), pretrained=False, width=4):
        super().__init__(config, class_names)
        layers = nn.Conv2d(3, width, 8, 8), nn.BatchNorm2d(width), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        self.network = nn.Sequential(*layers, nn.Dropout(), nn.Linear(width, 2))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, images):
        return self.network(images).exp()

    def loss(self, batch):
        self.steps.add_(1)
        return {"size": (self(batch.images / 255) - batch.boxes[:, 0, 2:]).abs().mean()}

    def detect(self, images):
        return [torch.tensor([[0, 0, *size, 0.5, 0]]) for size in self(images / 255).tolist()]


def raise_interrupt(record):
    raise KeyboardInterrupt


def test_the_manuals_detector_learns_and_resumes_in_a_new_process(tmp_path):
    (source,) = re.findall(r"```python\n(# cells.py\n.*?)```", PYTHON_MANUAL, re.S)
    assert source.count("\n") < 80
    (tmp_path / "cells.py").write_text(source, encoding="utf-8")
    runpy.run_path(str(tmp_path / "cells.py"))
    write_shapes(tmp_path / "data", 150)
    options = SHORT_RUN | {"width": 48, "lr": 5e-3, "epochs": 4, "epoch_repeats": 5, "zoom": 1.2}
    with pytest.raises(KeyboardInterrupt):
        detection.train(tmp_path / "data", out=tmp_path / "run", model="cells", callbacks=[raise_interrupt], **options)
    (tmp_path / "resume.py").write_text(RESUME_SCRIPT)
    run_script(tmp_path / "resume.py", working_directory=tmp_path)
    width, epochs, map50 = (tmp_path / "results.txt").read_text().split()
    assert (width, epochs) == ("48", "4")
    assert float(map50) > 0.7


@pytest.mark.parametrize("model", [OneBox, OneBox(width=6)], ids=["class", "instance"])
def test_an_unregistered_detector_resumes_and_loads_when_it_is_passed_again(shapes, tmp_path, model):
    uninterrupted = detection.train(
        shapes, out=tmp_path / "uninterrupted", model=model, best_metric="last", **SHORT_RUN
    )
    with pytest.raises(KeyboardInterrupt):
        detection.train(shapes, out=tmp_path / "run", model=model, callbacks=[raise_interrupt], **SHORT_RUN)
    del DETECTORS["OneBox"]
    with pytest.raises(detection.UserError, match="pass it as model="):
        detection.train(shapes, out=tmp_path / "run", resume=True)
    assert detection.train(shapes, out=tmp_path / "run", resume=True, model=model).history == uninterrupted.history
    loaded = detection.load(uninterrupted.folder, model=model)
    assert loaded.predict(shapes / "JPEGImages/synthetic_00001.jpg", 0).names == ["circle"]
    assert loaded.checkpoint.weights["steps"] == 6


def test_an_instance_is_copied_and_each_run_keeps_its_own(shapes, tmp_path):
    models = OneBox(width=2), OneBox(width=3)
    runs = [
        detection.train(shapes, out=tmp_path / str(index), model=model, **SHORT_RUN)
        for index, model in enumerate(models)
    ]
    assert [len(run.model.checkpoint.weights["network.0.bias"]) for run in runs] == [2, 3]
    assert models[0].steps == 0


def test_an_invalid_detector_or_option_is_rejected(shapes, tmp_path):
    class ScalarLoss(OneBox):
        def loss(self, batch):
            return super().loss(batch)["size"]

    for options, message in [
        ({"model": nn.Linear}, "Linear is neither"),
        ({"model": ScalarLoss}, "must be a dict"),
        ({"model": OneBox, "head_width": 64}, "does not apply"),
    ]:
        with pytest.raises(detection.UserError, match=message):
            detection.train(shapes, out=tmp_path / message, **options, **SHORT_RUN)


def test_overridden_parts_and_parameter_groups_set_the_learning_rates():
    class WithParts(OneBox):
        def pretrained_part(self):
            return self.network[0]

        def quick_part(self):
            return self.network[-1]

    class WithGroups(OneBox):
        def get_parameter_groups(self):
            return [ParameterGroup(list(self.parameters()), lr_scale=3)]

    config = make_config(None, {"lr": 1, "backbone_lr_scale": 0.5})
    for model, expected in [(WithParts(config), [0.5, 1, 10]), (WithGroups(config), [3, 3, 3])]:
        groups = build_optimizer(model).param_groups
        peak_lrs = {parameter: group["peak_lr"] for group in groups for parameter in group["params"]}
        assert [peak_lrs[model.network[index].weight] for index in (0, 1, -1)] == expected
