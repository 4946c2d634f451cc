"""The plan's choices that follow from measurements of the device."""

from types import SimpleNamespace

import pytest
import torch

import detection
from detection.api.train import create_partitions
from detection.config import make_config
from detection.data import read_dataset
from detection.data.synthetic import write_shapes
from detection.inference.checkpoint import Checkpoint
from detection.models.detector import build_detector
from detection.models.strata import Strata
from detection.runtime.device import DeviceContext
from detection.training.autoconfig import device_profile
from detection.training.configuration import ConfigRequest
from detection.training.interruptions import StopRequest
from detection.training.schedule import Schedule
from detection.training.start import build_initial_model
from detection.utils.errors import Stopped

SMALL_MODEL = {"backbone": "test_resnet", "pretrained_backbone": False, "neck_width": 16}
pytestmark = pytest.mark.slow


@pytest.fixture
def make_plan(shapes):
    def create_plan(**options):
        request = ConfigRequest("fast", SMALL_MODEL | options)
        return build_initial_model(create_partitions(read_dataset(shapes), request), request)[1]

    return create_plan


def simulate_step_seconds(monkeypatch, seconds):
    ticks = iter(range(10**6))
    clock = SimpleNamespace(perf_counter=lambda: next(ticks) * seconds, monotonic=device_profile.time.monotonic)
    monkeypatch.setattr(device_profile, "time", clock)
    monkeypatch.setattr(device_profile, "BENCHMARK_SECONDS", 0)


def test_a_timed_plan_follows_the_measured_speed(make_plan, monkeypatch):
    plans = []
    for step_seconds in (1, 0.1, 0.01):
        simulate_step_seconds(monkeypatch, step_seconds)
        plans.append(make_plan(time_limit=100))
    slow, medium, fast = plans
    assert (medium.speed / slow.speed, fast.speed / medium.speed) == pytest.approx((10, 10), rel=0.3)
    assert slow.config.lr > fast.config.lr
    assert f"measured at {fast.speed:.3g} times" in fast.reasons[0]


def test_a_batch_that_runs_out_of_memory_is_accumulated_unless_the_user_chose_it(make_plan, monkeypatch):
    forward = Strata.forward

    def forward_within_memory(model, images):
        if len(images) > 3:
            raise torch.OutOfMemoryError
        return forward(model, images)

    monkeypatch.setattr(Strata, "forward", forward_within_memory)
    monkeypatch.setattr(DeviceContext, "gpu_memory_bytes", 2**33)
    planned = make_plan().config
    explicit = make_plan(batch_size=8).config
    assert (planned.batch_size, planned.accumulate) == (2, 4)
    assert (explicit.batch_size, explicit.accumulate) == (8, 1)


def test_the_memory_trial_uses_the_largest_multi_scale_size_and_releases_the_cache(monkeypatch):
    events = []

    def run_out_of_memory(model, images):
        events.append(tuple(images.shape))
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Strata, "forward", run_out_of_memory)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("empty_cache"))
    config = make_config("fast", SMALL_MODEL | {"img_size": 128, "multi_scale": 0.5, "device": "cpu"})
    assert not device_profile.can_fit_in_memory(build_detector(config, "ab", {}), DeviceContext.from_config(config), 4)
    assert events == [(5, 3, 192, 192), "empty_cache"]


def test_a_resumed_timed_run_keeps_its_plan_without_measuring_again(shapes, minimal_options, monkeypatch, tmp_path):
    speeds = [1.0]
    monkeypatch.setattr("detection.training.autoconfig.planner.measure_speed", lambda _: speeds.pop())
    options = minimal_options | {"epochs": 2, "time_limit": 10_000, "out": tmp_path / "run", "resume": True}
    stop = StopRequest()
    with pytest.raises(Stopped):
        detection.train(shapes, stop=stop, callbacks=[lambda _: setattr(stop, "signal", 15)], **options)
    stopped = Checkpoint.load(tmp_path / "run/last.pt")
    run = detection.train(shapes, **options)
    assert (speeds, run.config, len(run.history)) == ([], stopped.config, 2)
    assert "measured at 1 times" in Checkpoint.load(tmp_path / "run/last.pt").plan[0]


def test_a_slow_first_pass_does_not_count_as_validation_time(shapes, monkeypatch):
    config = make_config("fast", SMALL_MODEL | {"device": "cpu"})
    dataset = read_dataset(shapes).select_images([0, 1])
    monkeypatch.setattr(device_profile, "time", SimpleNamespace(monotonic=iter([0, 30, 30, 31]).__next__))
    model = build_detector(config, dataset.class_names, {})
    seconds = device_profile.measure_validation_seconds(model, dataset, DeviceContext.from_config(config))
    assert seconds == pytest.approx(0.5 + device_profile.SCORING_SECONDS_PER_IMAGE)


def test_a_slow_validation_is_limited_to_a_subset(monkeypatch, tmp_path):
    write_shapes(tmp_path / "data", 400)
    monkeypatch.setattr("detection.training.autoconfig.planner.measure_validation_seconds", lambda *_: 0.25)
    request = ConfigRequest("fast", SMALL_MODEL | {"time_limit": 400})
    model, plan = build_initial_model(create_partitions(read_dataset(tmp_path / "data"), request), request)
    assert (plan.validation_images, model.config.val_images) == (64, 40)


@pytest.mark.slow
def test_an_overestimated_validation_is_measured_again_during_the_run(shapes, minimal_options, monkeypatch, tmp_path):
    estimates = iter([1.0, 0.001])
    monkeypatch.setattr("detection.training.validation.measure_validation_seconds", lambda *_: next(estimates))
    reserved_seconds = []
    advance = Schedule.advance

    def record_reserve(schedule):
        reserved_seconds.append(schedule.final_evaluation_seconds)
        advance(schedule)

    monkeypatch.setattr(Schedule, "advance", record_reserve)
    options = minimal_options | {"epochs": 2, "time_limit": 10_000, "val_images": 2}
    image_count = detection.train(shapes, out=tmp_path / "run", **options).scores["images"]
    assert (reserved_seconds[0], reserved_seconds[-1]) == pytest.approx((image_count, 0.001 * image_count))
