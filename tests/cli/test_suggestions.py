"""An unknown flag gets a suggestion only if a flag of the command is close in meaning."""

import pytest

from detection.cli import parse_arguments

TRAIN = "train data"
PREDICT = "predict model image.jpg"
SPLIT = "split data --out output"


def get_error(capsys, command):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments(command.split())
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (f"{PREDICT} --conf 0.5", "--score-threshold"),
        (f"{PREDICT} --conf-thres=0.5", "--score-threshold"),
        (f"{PREDICT} --max_det 10", "--max-detections"),
        (f"{TRAIN} --conf 0.5", "--threshold"),
        (f"{TRAIN} --imgsz 640", "--img-size"),
        (f"{TRAIN} --weights best.pt", "--init"),
        (f"{TRAIN} --batch_size 8", "--batch-size"),
        (f"{TRAIN} --epoch 3", "--epochs"),
        (f"{TRAIN} --epcohs 3", "--epochs"),
        (f"{TRAIN} --mosaics 1", "--mosaic"),
        (f"{SPLIT} --ratiox 0.5", "--ratios"),
    ],
)
def test_a_synonym_or_a_typo_gets_a_suggestion(capsys, command, expected):
    assert f"Did you mean {expected!r}?" in get_error(capsys, command)


@pytest.mark.parametrize(
    "command",
    [
        "check data --conf 0.5",
        f"{PREDICT} --show",
        f"{PREDICT} --save-crop",
        f"{TRAIN} --max-scale 2",
        f"{TRAIN} --cos-lr",
        f"{SPLIT} --lambda-obj 1",
        f"{SPLIT} -x",
    ],
)
def test_a_flag_with_another_meaning_gets_no_suggestion(capsys, command):
    assert get_error(capsys, command).endswith(f"See stratadet {command.split()[0]} --help.\n")
