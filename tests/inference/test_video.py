import json
import struct
import weakref
from pathlib import PureWindowsPath

import cv2
import numpy as np
import pytest

import detection
from detection.api.predict import predict
from detection.api.predict_outputs import strip_common_directory
from detection.inference.model import Model
from detection.inference.video import VideoReader
from detection.inference.video_writer import open_video_writer
from detection.structures.boxes import convert_xyxy_to_xywh

FRAME_RATE = 20


@pytest.fixture(scope="module")
def model(trained_run):
    return detection.load(trained_run.folder)


def write_shapes_video(path, shapes, codec="mp4v", repeats=1):
    writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*codec), FRAME_RATE, (160, 128))
    for file in sorted((shapes / "JPEGImages").iterdir()) * repeats:
        writer.write(cv2.imread(str(file)))
    writer.release()
    return path


def read_frames(path):
    capture = cv2.VideoCapture(str(path))
    return [capture.retrieve()[1][..., ::-1] for _ in iter(capture.grab, False)]


def read_json(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("stride", [1, 7])
def test_video_frames_give_the_same_detections_as_arrays(stratadet, shapes, trained_run, model, tmp_path, stride):
    video_path = write_shapes_video(tmp_path / "clip 1%d.MP4", shapes)
    json_path = tmp_path / "predictions.json"
    drawings = tmp_path / "drawings"
    for _ in range(2):  # the second run recognizes its earlier outputs, and replaces them
        stratadet("predict", trained_run.folder, video_path, "--every", stride, "--json", json_path, "--draw", drawings)
    frames = read_frames(video_path)[::stride]
    expected = [
        [number, number / FRAME_RATE, *xywh, score]
        for number, detections in zip(range(0, 40, stride), model.stream(frames), strict=True)
        for xywh, score in zip(convert_xyxy_to_xywh(detections.boxes), detections.scores, strict=True)
    ]
    assert len(expected) > 5
    actual = [[entry["frame"], entry["time"], *entry["bbox"], entry["score"]] for entry in read_json(json_path)]
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    (drawing_path,) = drawings.iterdir()
    assert VideoReader(drawing_path).frame_rate == pytest.approx(FRAME_RATE / stride, abs=0.01)
    differences = np.abs(np.array(read_frames(drawing_path), int) - frames)
    assert differences.max() > 100
    assert np.median(differences) < 10


def test_a_video_can_be_written_at_one_frame_per_hour(tmp_path):
    with open_video_writer(tmp_path / "slow.mp4", 1 / 3600) as write_frame:
        for gray_level in (0, 255):
            write_frame(np.full((64, 64, 3), gray_level, np.uint8))
    assert [frame.mean() > 128 for frame in read_frames(tmp_path / "slow.mp4")] == [False, True]


def test_rotation_metadata_is_applied_to_frames(shapes, tmp_path):
    path = write_shapes_video(tmp_path / "clip.mp4", shapes)
    stored_frame = read_frames(path)[0]
    content = bytearray(path.read_bytes())
    # The track header's matrix (ISO/IEC 14496-12), set to a clockwise rotation by 90 degrees.
    struct.pack_into(">9i", content, content.index(b"tkhd") + 44, 0, 0x10000, 0, -0x10000, 0, 0, 0, 0, 0x40000000)
    path.write_bytes(content)
    np.testing.assert_array_equal(next(VideoReader(path).iter_frames()).image, np.rot90(stored_frame, -1))
    assert VideoReader(path).frame_size == stored_frame.shape[:2]


def test_corrupt_videos_do_not_affect_other_files_or_earlier_frames(stratadet, shapes, trained_run, tmp_path):
    intact = write_shapes_video(tmp_path / "intact.avi", shapes, "MJPG")
    (tmp_path / "truncated.avi").write_bytes(intact.read_bytes()[: intact.stat().st_size // 2])
    (tmp_path / "text.mp4").write_text("not a video")
    files = [tmp_path / "text.mp4", tmp_path / "truncated.avi", shapes / "JPEGImages/synthetic_00001.jpg", intact]
    json_path = tmp_path / "predictions.json"
    output = stratadet("predict", trained_run.folder, *files, "--json", json_path, status=1)
    assert "text.mp4 is not a video" in output
    assert "truncated.avi is corrupt" in output
    assert "intact.avi is corrupt" not in output

    def list_early_detections(image_id):
        entries = [entry for entry in read_json(json_path) if entry["image_id"] == image_id]
        return [(entry["frame"], entry["category_id"]) for entry in entries if entry["frame"] < 15]

    assert list_early_detections("truncated") == list_early_detections("intact") != []


def test_ctrl_c_keeps_the_outputs_and_few_frames_are_in_memory(shapes, trained_run, tmp_path, monkeypatch):
    original_predict = Model._predict_inputs
    frame_references = []
    live_frame_counts = []

    def predict_until_interrupt(self, inputs, *arguments, **options):
        if len(frame_references) >= 160:
            raise KeyboardInterrupt
        inputs = list(inputs)
        frame_references.extend(weakref.ref(image) for image, _ in inputs)
        live_frame_counts.append(sum(reference() is not None for reference in frame_references))
        return original_predict(self, inputs, *arguments, **options)

    monkeypatch.setattr(Model, "_predict_inputs", predict_until_interrupt)
    video_path = write_shapes_video(tmp_path / "clip.mp4", shapes, repeats=5)
    json_path = tmp_path / "predictions.json"
    drawings = tmp_path / "drawings"
    with pytest.raises(KeyboardInterrupt):
        predict(trained_run.folder, [video_path], score_threshold=0, json=json_path, draw=drawings)
    assert read_json(json_path)[-1]["frame"] == 159
    assert [(path.name, VideoReader(path).frame_count) for path in drawings.iterdir()] == [("clip.boxes.mp4", 160)]
    assert max(live_frame_counts) <= 32


def test_a_live_stream_does_not_read_ahead(shapes, model):
    files = sorted((shapes / "JPEGImages").iterdir())[:3]
    source = iter(files)
    detections = next(model.stream(source, live=True))
    assert list(source) == files[1:]
    np.testing.assert_allclose(detections.boxes, next(model.stream(files)).boxes, atol=1e-3)


def test_drawings_get_one_directory_per_windows_drive():
    files = [*map(PureWindowsPath, ["C:/a/1.jpg", "C:/a/b/1.jpg", "D:/a/1.jpg", "//nas/images/1.jpg"])]
    assert strip_common_directory(files[:2]) == ["1.jpg", "b/1.jpg"]
    assert strip_common_directory(files) == ["C/a/1.jpg", "C/a/b/1.jpg", "D/a/1.jpg", "nas/images/1.jpg"]


def write_numbered_video(path, codec, size=(160, 128), frame_count=60):
    """Write frames of noise whose top rows have the gray level 4 × the frame's number."""
    rng = np.random.default_rng(0)
    writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*codec), FRAME_RATE, size)
    for number in range(frame_count):
        frame = cv2.resize(rng.integers(256, size=(16, 20, 3), dtype=np.uint8), size)
        frame[:32] = 4 * number
        writer.write(frame)
    writer.release()
    return path


def corrupt_bytes(path, start_fraction, end_fraction):
    """Overwrite a range of the file with zeros."""
    content = bytearray(path.read_bytes())
    start = int(start_fraction * len(content))
    end = int(end_fraction * len(content))
    content[start:end] = bytes(end - start)
    path.write_bytes(content)


@pytest.mark.parametrize(("suffix", "codec"), [(".mp4", "mp4v"), (".avi", "MJPG"), (".mkv", "mp4v"), (".ts", "mpg2")])
def test_decoding_continues_after_corrupt_packets_and_reports_them(tmp_path, suffix, codec):
    path = write_numbered_video(tmp_path / f"clip{suffix}", codec)
    intact = VideoReader(path)
    assert (len(list(intact.iter_frames())), intact.decode_error) == (60, None)
    corrupt_bytes(path, 0.3, 0.37)
    corrupt = VideoReader(path)
    frames = list(corrupt.iter_frames())
    assert 40 < len(frames) < 60
    assert frames[-1].image[:16].mean() == pytest.approx(4 * 59, abs=3)
    assert f"only {len(frames)} of its" in corrupt.decode_error


def test_frames_after_corrupt_packets_keep_their_numbers(stratadet, trained_run, tmp_path):
    path = write_numbered_video(tmp_path / "clip.mp4", "mp4v")
    corrupt_bytes(path, 0.3, 0.4)
    arguments = ("--score-threshold", 0, "--json", tmp_path / "predictions.json")
    assert "of its 60 frames" in stratadet("predict", trained_run.folder, path, *arguments, status=1)
    entries = read_json(tmp_path / "predictions.json")
    assert entries[-1]["frame"] == 59
    assert [entry["time"] for entry in entries] == pytest.approx([entry["frame"] / FRAME_RATE for entry in entries])


def test_corrupt_last_frames_are_reported(tmp_path):
    path = write_numbered_video(tmp_path / "clip.mp4", "mp4v")
    content = path.read_bytes()
    end_fraction = (content.index(b"moov") - 4) / len(content)
    corrupt_bytes(path, end_fraction - 0.04, end_fraction)
    video = VideoReader(path)
    assert 55 < len(list(video.iter_frames())) < 60
    assert "of its 60 frames" in video.decode_error


def test_a_video_trimmed_by_an_edit_list_is_not_reported_as_truncated(tmp_path):
    path = write_numbered_video(tmp_path / "clip.mp4", "mp4v")
    content = bytearray(path.read_bytes())
    (time_scale,) = struct.unpack_from(">I", content, content.index(b"mdhd") + 16)
    struct.pack_into(">Ii", content, content.index(b"elst") + 12, 2600, int(0.4 * time_scale))  # duration and start
    path.write_bytes(content)
    video = VideoReader(path)
    assert (len(list(video.iter_frames())), video.decode_error) == (52, None)


def test_a_failed_drawing_keeps_the_json_and_the_other_drawings(stratadet, trained_run, tmp_path):
    wide = write_numbered_video(tmp_path / "wide.avi", "MJPG", (8400, 64), frame_count=2)
    narrow = write_numbered_video(tmp_path / "narrow.avi", "MJPG", frame_count=2)
    arguments = ("--score-threshold", 0, "--json", tmp_path / "predictions.json", "--draw", tmp_path / "drawings")
    assert stratadet("predict", trained_run.folder, wide, narrow, *arguments, status=1).count("width 8400") == 1
    frames = {(entry["image_id"], entry["frame"]) for entry in read_json(tmp_path / "predictions.json")}
    assert frames == {("wide", 0), ("wide", 1), ("narrow", 0), ("narrow", 1)}
    assert [file.name for file in (tmp_path / "drawings").iterdir()] == ["narrow.avi.boxes.mp4"]
