import json
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from PIL import Image

from detection.data import read_dataset
from detection.partitions import duplicates
from detection.partitions.groups import find_groups
from detection.partitions.splitting import choose_split
from detection.utils.errors import UserError


@pytest.fixture
def make_dataset(shapes, tmp_path):
    """Return a function that makes a dataset of file names in tmp_path, without writing the image files."""
    dataset = read_dataset(shapes)
    return lambda *files: replace(dataset.select_images(np.arange(len(files))), root=tmp_path, files=np.array(files))


def list_grouped_images(dataset, *arguments, **keywords):
    group_ids = find_groups(dataset, *arguments, **keywords).ids
    return sorted(
        np.flatnonzero(group_ids == label).tolist() for label in set(group_ids) if (group_ids == label).sum() > 1
    )


def test_only_files_with_the_same_bytes_are_identical(make_dataset, tmp_path):
    body = np.random.default_rng(0).bytes(20_000)
    contents = [body, b"x" + body[1:], body, body[:-1] + b"x", body + b"x", b"", b""]
    for index, content in enumerate(contents):
        (tmp_path / f"{index}.jpg").write_bytes(content)
    dataset = make_dataset(*(f"{index}.jpg" for index in range(9)), "8.jpg")
    assert list_grouped_images(dataset) == [[0, 2], [8, 9]]
    assert list_grouped_images(dataset, "none") == []


def test_copy_groups_and_pattern_groups_are_merged(make_dataset):
    dataset = make_dataset(
        "a/v1_1_jpg.rf.0a.jpg", "b/v1_1_jpg.rf.1b_jpg.rf.2c (1).jpg", "b/v1_2.jpg", "b/v10_1.jpg", "c/other.jpg"
    )
    assert list_grouped_images(dataset) == [[0, 1]]
    assert list_grouped_images(dataset, r"^(v\d+)_") == [[0, 1, 2]]
    assert list_grouped_images(dataset, r"^\w+/") == [[0, 1, 2, 3]]
    assert "no group to 1 images (first: c/other.jpg)" in find_groups(dataset, r"v\d+").notes[0]


@pytest.mark.parametrize(
    "text",
    [
        "image,group\nx/é 1.jpg,A\n02.jpg,A\n03,B\ny/04.jpg,\n",
        "\ufeffPatients\r\n\r\nGroup;note;Image\r\nA;a,b;x\\é 1.jpg\r\n;;\r\n a ;;02\r\n",
        "image,group\nx/e\u0301 1.jpg,Anna Berg\n02,anna \u00a0Berg\u200b\n03,Anna Borg\n",
        'image\tgroup\n"é 1"\tA\n02\tA\n03\tB\n04\nelsewhere.jpg\tB\n',
    ],
)
def test_a_table_may_vary_in_delimiter_case_and_encoding(make_dataset, tmp_path, text):
    table = tmp_path / ("groups.tsv" if "\t" in text else "groups.csv")
    table.write_bytes(text.encode())
    assert list_grouped_images(make_dataset("x/é 1.jpg", "x/02.jpg", "x/03.jpg", "y/04.jpg"), str(table)) == [[0, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,patient\n02,A\n", "columns image and group"),
        ('image,group\nx/01.jpg,A\n02,"B\ny/01.jpg,B\n', "line 3: a cell has an opening quote"),
        pytest.param(
            'image,group\n02,"B\n' + "y/01.jpg,B\n" * 20_000, "line 2: a cell has an opening quote", id="long"
        ),
        ("image,group\n02,\n", "assigns no group to any image"),
        ("image,group\n2,A\n", "line 2: '2' matches no image"),
        ("image,group\n01.jpg,A\n", "line 2: '01.jpg' matches no image .* or more than one"),
        ("image,group\n02,A\n02.jpg,B\n", "line 3: .* another group"),
    ],
)
def test_an_invalid_table_error_names_the_line(make_dataset, tmp_path, text, message):
    (tmp_path / "groups.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        find_groups(make_dataset("x/01.jpg", "y/01.jpg", "02.jpg"), str(tmp_path / "groups.csv"))


def test_grouping_by_a_coco_field(tmp_path):
    images = [
        {"id": index, "file_name": f"{index}.jpg", "video": video} for index, video in enumerate([0, 7, 0, None, None])
    ]
    content = {"images": images, "annotations": [], "categories": [{"id": 1, "name": "a"}]}
    (tmp_path / "a.json").write_text(json.dumps(content))
    dataset = read_dataset(tmp_path / "a.json")
    assert list_grouped_images(dataset, "field:video") == [[0, 2]]
    with pytest.raises(UserError, match="Did you mean 'video'"):
        find_groups(dataset, "field:vidoe")
    with pytest.raises(UserError, match="field:NAME"):
        find_groups(dataset, "video")


@pytest.mark.parametrize("seed", range(3))
def test_banded_search_equals_comparing_all_pairs(seed):
    rng = np.random.default_rng(seed)
    originals = rng.integers(2**64, size=40, dtype=np.uint64).tolist()
    flips = [sum(1 << bit for bit in rng.choice(64, rng.integers(1, 9), replace=False).tolist()) for _ in range(200)]
    hashes = dict(enumerate({*originals, *(originals[index % 40] ^ flip for index, flip in enumerate(flips))}))
    distances = {
        (first, second): (hashes[first] ^ hashes[second]).bit_count() for first, second in combinations(hashes, 2)
    }
    expected_pairs = {pair for pair, distance in distances.items() if distance <= duplicates.MAX_HAMMING_DISTANCE}
    assert expected_pairs
    assert {tuple(sorted(pair)) for pair in duplicates.find_near_duplicates(hashes)} == expected_pairs


def test_near_duplicates_survive_resizing_and_other_encodings(make_dataset, tmp_path):
    for seed in range(3):
        noise = np.random.default_rng(seed).integers(256, size=(9, 12, 3), dtype=np.uint8)
        image = Image.fromarray(noise).resize((400, 300))
        image.save(tmp_path / f"{seed}.png")
    image.resize((200, 150)).save(tmp_path / "small.jpg", quality=60)
    Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 257).save(tmp_path / "deep.png")
    image.convert("CMYK").save(tmp_path / "print.jpg")
    (tmp_path / "corrupt.jpg").write_text("not an image")
    dataset = make_dataset(
        "0.png", "1.png", "2.png", "small.jpg", "deep.png", "print.jpg", "corrupt.jpg", "missing.jpg"
    )
    assert list_grouped_images(dataset) == []
    assert list_grouped_images(dataset, near_duplicates=True) == [[2, 3, 4, 5]]


def test_near_duplicates_respect_the_image_size_limit(make_dataset, tmp_path, monkeypatch):
    Image.new("L", (40, 40)).save(tmp_path / "large.png")
    monkeypatch.setattr("detection.data.images.MAX_IMAGE_PIXELS", 1000)
    assert (
        "skipped 1 missing or unreadable images"
        in find_groups(make_dataset("large.png"), near_duplicates=True).notes[0]
    )


@pytest.mark.parametrize("method", ["milp", "greedy", "random"])
def test_a_runs_split_keeps_copies_together(make_dataset, method):
    dataset = make_dataset(*(f"photo{index // 4}_jpg.rf.{index:032x}.jpg" for index in range(40)))
    for seed in range(3):
        partitions = choose_split(dataset, method, seed).resolve(dataset)
        assert not set(partitions["train"] // 4) & set(partitions["val"] // 4)


def test_a_predefined_split_reports_its_leaks(make_dataset):
    dataset = make_dataset("a_jpg.rf.1.jpg", "b_1.jpg", "a_jpg.rf.2.jpg", "b_2.jpg")
    dataset = replace(dataset, partitions={"train": np.array([0, 1]), "val": np.array([2, 3])})
    assert "LEAK: 1 images of val" in choose_split(dataset, None, 0).describe()
    assert "LEAK: 2 images of val" in choose_split(dataset, "official", 0, group_by="^.").describe()


def test_voc2007_has_three_pairs_of_identical_files(real_data):
    dataset = read_dataset(real_data / "VOC2007")
    pairs = [dataset.image_ids[images].tolist() for images in list_grouped_images(dataset)]
    assert pairs == [["000338", "007284"], ["000949", "005042"], ["008037", "009623"]]  # as md5sum finds
