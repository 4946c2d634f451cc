"""The learning-rate schedule and the time time_limit."""

from types import SimpleNamespace

import pytest

from detection.config import Config
from detection.training.schedule import Schedule, compute_epoch_count, compute_lr_factor


def test_cosine_has_a_linear_warmup():
    lr_factors = [compute_lr_factor(Config(warmup=0.2), progress) for progress in (0, 0.1, 0.2, 0.6, 1)]
    assert lr_factors == pytest.approx([0.04, 0.52, 1, 0.5, 0], abs=0.003)


def test_a_small_dataset_gets_more_epochs():
    assert [compute_epoch_count(Config(), image_count) for image_count in (160, 8000, 100_000)] == [150, 25, 10]
    assert compute_epoch_count(Config(epochs=3, time_limit=9), 160) == 3


@pytest.mark.parametrize("final_evaluation_seconds", [0, 27])
@pytest.mark.parametrize("time_limit", range(45, 400, 7))
def test_a_time_limit_covers_the_whole_schedule_and_the_last_validations(
    monkeypatch, time_limit, final_evaluation_seconds
):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("detection.training.schedule.time", SimpleNamespace(monotonic=lambda: clock.now))
    schedule = Schedule(max_batches=10**6, time_limit=time_limit, start_time=0)
    schedule.validation_seconds = 10
    schedule.final_evaluation_seconds = final_evaluation_seconds
    while schedule.progress < 1:
        for _ in range(200):
            clock.now += 0.5
            schedule.advance()
            if schedule.progress >= 1:
                break
        clock.now += 10
        schedule.record_validation(10)
    assert time_limit - 25 < clock.now + final_evaluation_seconds <= time_limit


def test_a_slow_first_batch_neither_ends_the_run_nor_skips_the_warmup(monkeypatch):
    times = iter([30, 30.1])
    monkeypatch.setattr("detection.training.schedule.time", SimpleNamespace(monotonic=lambda: next(times)))
    schedule = Schedule(max_batches=10**6, time_limit=90, start_time=0)
    for _ in range(2):
        schedule.advance()
        assert schedule.progress < 0.01


def test_the_time_budget_carries_over_and_excludes_the_time_between_jobs(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("detection.training.schedule.time", SimpleNamespace(monotonic=lambda: clock.now))
    first = Schedule(max_batches=10**6, time_limit=1000, start_time=0)
    for clock.now in range(1, 401):
        first.advance()
    state = first.state_dict()
    clock.now = 50_000
    second = Schedule(max_batches=10**6, time_limit=1000, start_time=clock.now)
    second.load_state_dict(state)
    clock.now += 100
    second.advance()
    assert (second.batch_count, second.progress) == (401, pytest.approx(0.5, abs=0.01))


@pytest.mark.parametrize(("batches_per_epoch", "expected_seconds"), [(1000, 53), (10, 20)])
def test_a_run_that_cannot_finish_an_epoch_reserves_one_validation(monkeypatch, batches_per_epoch, expected_seconds):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("detection.training.schedule.time", SimpleNamespace(monotonic=lambda: clock.now))
    schedule = Schedule(max_batches=10**6, time_limit=100, start_time=0)
    schedule.validation_seconds = 30
    schedule.final_evaluation_seconds = 40
    schedule.first_candidate_batch = batches_per_epoch
    while schedule.progress < 1:
        clock.now += 1
        schedule.advance()
    assert clock.now == pytest.approx(expected_seconds, abs=1)
