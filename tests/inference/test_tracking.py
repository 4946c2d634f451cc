import json
import tracemalloc
from itertools import islice

import av
import cv2
import numpy as np
import pytest
from trackers.core.bytetrack.tracklet import ByteTrackTracklet

import detection
from detection.config import Config
from detection.inference import video_writer
from detection.inference.box_filter import ScalarBoxFilter
from detection.inference.model import Model
from detection.inference.predictor import Predictor
from detection.inference.provenance import Provenance
from detection.inference.video import VideoReader
from detection.inference.video_writer import open_video_writer
from detection.partitions.manifest import Manifest
from detection.structures.instances import Instances
from detection.transforms.geometry import ResizePolicy
from detection.utils.errors import UserError

WIDTH = 160
HEIGHT = 96
FRAME_RATE = 10
LINE = (80, 0, 80, HEIGHT)
ZONE = (38, 0, 122, 0, 122, 32, 38, 32)


def detect_squares(inputs, threshold):
    """Detect each bright square twice: as a car with its gray level as the score, and as a less likely truck."""
    outputs = []
    for image in inputs:
        _, _, statistics, _ = cv2.connectedComponentsWithStats((image[..., 0] > 12).astype(np.uint8))
        rows = []
        for left, top, width, height, _ in statistics[1:].tolist():
            score = image[top + height // 2, left + width // 2, 0] / 255
            box = [left, top, left + width, top + height]
            rows += [[*box, score, 0], [*box, 0.9 * score, 1]]
        outputs.append(Instances.from_detector_output(np.array(rows).reshape(-1, 6)))
    return outputs


@pytest.fixture
def model(monkeypatch):
    """Return a model with a threshold far below ByteTrack's defaults, which the predict command loads too."""
    predictor = Predictor(detect_squares, ResizePolicy((WIDTH, HEIGHT)), nms_iou=0.5)
    provenance = Provenance(config=Config(), split=Manifest(partitions={}), trained_on=())
    model = Model(("car", "truck"), (1, 2), 0.2, predictor, checkpoint=provenance, hardware="cpu", rebuild=None)
    monkeypatch.setattr("detection.api.predict.load", lambda *_, **__: model)
    return model


def render_squares(*centers, level=77):
    image = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for x, y in centers:
        image[y - 8 : y + 8, max(0, x - 8) : x + 8] = level
    return image


def iter_traffic_frames():
    """Yield 36 frames, in which one square moves right, one moves left, and one jitters on LINE."""
    for number in range(36):
        yield render_squares((8 + 4 * number, 16), (152 - 4 * number, 48), (79 + number % 3, 80))


@pytest.fixture
def video_path(tmp_path):
    with open_video_writer(tmp_path / "traffic.mp4", FRAME_RATE) as write_frame:
        for image in iter_traffic_frames():
            write_frame(image)
    return tmp_path / "traffic.mp4"


def count_objects(results):
    counter = detection.ObjectCounter([LINE], [ZONE])
    for detections in results:
        counter.update(detections)
    return counter.to_dict()


@pytest.mark.parametrize("every", [1, 3])
def test_each_object_is_tracked_and_counted_once(model, every):
    results = list(model.stream(iter_traffic_frames(), track=True, every=every, frame_rate=FRAME_RATE))
    assert [detections.frame for detections in results] == list(range(0, 36, every))
    for detections in results:
        assert detections.track_ids[detections.boxes[:, 1].argsort()].tolist() == [1, 2, 3]
    counts = count_objects(results)
    assert counts["tracks"] == {"car": 3}
    (line,) = counts["lines"]
    assert line["by_class"] == {"car": {"in": 1, "out": 1}}
    assert {crossing["track_id"]: crossing["direction"] for crossing in line["crossings"]} == {1: "in", 2: "out"}
    (zone,) = counts["zones"]
    assert [(track["track_id"], track["dwell_seconds"]) for track in zone["tracks"]] == [(1, 2.1)]  # 84 px at 40 px/s
    assert zone["max_occupancy_by_second"] == [1, 1, 1, 0]


def test_a_track_survives_low_scores_and_a_short_occlusion(model):
    levels = [77] * 5 + [38] * 5 + [0] * 8 + [77] * 5 + [0] * 12 + [38] * 2 + [77] * 3
    frames = [render_squares((50 + number, 16), level=level) for number, level in enumerate(levels)]
    results = list(model.stream(frames, track=True, frame_rate=FRAME_RATE))
    track_ids = [detections.track_ids.sum() for detections in results]
    assert track_ids == [1] * 10 + [0] * 8 + [1] * 5 + [0] * 15 + [2] * 2
    assert [track["dwell_seconds"] for track in count_objects(results)["zones"][0]["tracks"]] == [2.3, 0.2]


def test_classes_and_agnostic_nms_select_detections(model):
    image = render_squares((50, 50))
    assert model.predict(image).names == ["car", "truck"]
    assert model.predict(image, agnostic_nms=True).names == ["car"]
    assert model.predict(image, classes="truck", agnostic_nms=True).names == ["truck"]
    assert model.predict(image, {"car": 0.4, "truck": 0.2}, agnostic_nms=True).names == ["truck"]
    assert next(model.stream([image], {"car": 0.4, "truck": 0.2}, track=True)).names == ["truck"]
    assert len(next(model.stream([image], track=True, agnostic_nms=False))) == 2
    with pytest.raises(UserError, match="Did you mean 'truck'"):
        model.predict(image, classes=["trucks"])


def test_the_command_writes_tracks_counts_and_a_video_for_browsers(stratadet, model, video_path, tmp_path):
    arguments = ["--track", "--line", ",".join(map(str, LINE)), "--zone", ",".join(map(str, ZONE))]
    arguments += ["--json", tmp_path / "boxes.json", "--counts", tmp_path / "counts.json"]
    for _ in range(2):  # the second run recognizes its earlier outputs, and replaces them
        output = stratadet("predict", "RUN", video_path, *arguments, "--mot", tmp_path, "--draw", tmp_path)
    assert "line 1: 1 in, 1 out" in output
    assert output.splitlines()[-1].startswith("Latency")
    expected_counts = count_objects(model.stream(video_path, track=True))
    assert json.loads((tmp_path / "counts.json").read_text()) == {
        "videos": [{"file_name": video_path.as_posix(), **expected_counts}]
    }
    entries = json.loads((tmp_path / "boxes.json").read_text())
    expected_rows = [[entry["frame"] + 1, entry["track_id"], *np.add(entry["bbox"], [1, 1, 0, 0])] for entry in entries]
    assert len(expected_rows) == 3 * 36
    np.testing.assert_allclose(np.loadtxt(tmp_path / "traffic.txt", delimiter=",")[:, :6], expected_rows, atol=0.01)
    with av.open(tmp_path / "traffic.boxes.mp4") as container:
        context = container.streams.video[0].cctx
        assert (context.name, context.pix_fmt) == ("h264", "yuv420p")
        red, green, blue = next(container.decode()).to_ndarray(format="rgb24")[50, 80].tolist()
    assert min(red, green) > blue + 100  # the yellow line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--line 0,0,9,9", "Pass --track"),
        ("--track --line 1,2,3", "X1,Y1,X2,Y2"),
        ("--track --line 5,5,5,5", "two different points"),
        ("--track --line 0.5,0,0.5,1", "in pixels"),
        ("--track --zone 0,0,50,50", "four corners"),
        ("--track --zone 0,0,50,0,0,50,50,50", "edges that cross"),
        ("--track --zone 200,0,300,0,300,50", "width 160 and height 96"),
        ("--track --classes bus", "car, truck"),
        ("--track --mot .", "not an earlier output"),
    ],
)
def test_invalid_tracking_flags_are_reported(stratadet, model, video_path, monkeypatch, flags, message):
    monkeypatch.chdir(video_path.parent)
    video_path.with_suffix(".txt").write_text("1,1,10,10,20,20,1,-1,-1,-1\n")  # a user's ground truth
    assert message in stratadet("predict", "RUN", video_path, *flags.split(), status=1)


def test_a_video_result_reads_its_frame_again_instead_of_keeping_it(model, video_path):
    results = list(model.stream(video_path, every=5))
    assert results[3].origin.get_cached_image() is None
    (frame,) = islice(VideoReader(video_path).iter_frames(), 15, 16)
    assert (results[3].source, results[3].frame, results[3].time) == (video_path, 15, 1.5)
    assert results[3].draw() == results[3].draw(frame.image)


def test_memory_does_not_grow_with_ended_tracks(model):
    frames = (render_squares((20 + number // 4 % 4 * 40, 60)) for number in range(1000))  # a new object every 4 frames
    counter = detection.ObjectCounter([(0, 90, WIDTH, 90)], [ZONE])
    results = model.stream(frames, track=True, frame_rate=2, live=True)
    allocated_bytes = []
    tracemalloc.start()
    for _ in range(2):
        for detections in islice(results, 80):
            counter.update(detections)
        allocated_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert counter.to_dict()["tracks"] == {"car": 40}
    assert allocated_bytes[1] - allocated_bytes[0] < 30_000


def test_the_scalar_filter_equals_that_of_bytetrack():
    boxes = np.random.default_rng(0).normal(3, 2, (30, 4)).cumsum(axis=0)
    expected = ByteTrackTracklet(boxes[0])
    actual = ByteTrackTracklet(boxes[0], ScalarBoxFilter)
    for index, box in enumerate(boxes[1:]):
        np.testing.assert_allclose(actual.predict(), expected.predict(), rtol=1e-9)
        if index % 5:
            actual.update(box)
            expected.update(box)


@pytest.mark.parametrize(("has_pyav", "expected_shape"), [(True, (34, 66, 3)), (False, (32, 64, 3))])
def test_a_video_with_odd_sides_keeps_its_colors(tmp_path, monkeypatch, has_pyav, expected_shape):
    monkeypatch.setattr(video_writer, "find_spec", lambda _: has_pyav)
    with open_video_writer(tmp_path / "odd.mp4", 29.97) as write_frame:
        write_frame(np.full((33, 65, 3), (200, 100, 50), np.uint8))
    (frame,) = VideoReader(tmp_path / "odd.mp4").iter_frames()
    assert frame.image.shape == expected_shape
    np.testing.assert_allclose(frame.image[16, 32], (200, 100, 50), atol=6)


def test_frames_in_a_directory_are_tracked_in_numeric_order(model, tmp_path):
    for number, image in enumerate(iter_traffic_frames()):
        cv2.imwrite(tmp_path / f"frame{number}.png", image)
    results = list(model.stream(tmp_path, track=True, frame_rate=FRAME_RATE))
    assert [detections.source.stem for detections in results] == [f"frame{number}" for number in range(36)]
    assert count_objects(results)["tracks"] == {"car": 3}


def test_a_video_in_a_list_of_images_is_not_reported_as_corrupt(model, video_path):
    with pytest.raises(UserError, match="not one image"):
        list(model.stream([video_path]))


def test_a_line_outside_a_later_video_is_reported_before_the_model_loads(stratadet, video_path, tmp_path):
    with open_video_writer(tmp_path / "small.mp4", FRAME_RATE) as write_frame:
        write_frame(np.zeros((32, 32, 3), np.uint8))
    videos = [video_path, tmp_path / "small.mp4"]
    output = stratadet("predict", "missing.pt", *videos, "--track", "--line", "80,0,80,96", status=1)
    assert "small.mp4, which have width 32" in output


def test_counting_continues_after_an_unreadable_first_frame(model):
    results = model.stream([b"", *iter_traffic_frames()], errors=[], track=True, frame_rate=FRAME_RATE)
    assert count_objects(results)["lines"][0]["by_class"] == {"car": {"in": 1, "out": 1}}


def test_a_zone_may_be_concave_or_closed():
    zones = ["0,0,9,0,4,4,9,9,0,9", "0,0,4,0,9,0,9,9,0,0"]
    assert [len(zone.points) for zone in detection.ObjectCounter(zones=zones).zones] == [5, 5]


@pytest.mark.parametrize("arguments", [{"lines": None}, {"lines": "1,2,3,4"}, {"zones": [np.eye(4, 3)]}])
def test_invalid_counter_arguments_are_reported(arguments):
    with pytest.raises(UserError, match=r"must be (a list|X1,Y1,X2,Y2,X3)"):
        detection.ObjectCounter(**arguments)
