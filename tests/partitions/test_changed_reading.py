"""Resuming a run on data that an earlier release read differently."""

import pytest

from detection.data import read_dataset
from detection.partitions.partitions import Partitions
from detection.utils.errors import UserError


def test_the_error_names_the_format_that_resumes_a_run_on_zero_based_voc(tmp_path, draw_scene):
    for index in range(5):
        box = f"<bndbox><xmin>{index}</xmin><ymin>2</ymin><xmax>20</xmax><ymax>20</ymax></bndbox>"
        (tmp_path / f"{index}.xml").write_text(f"<annotation><object><name>a</name>{box}</object></annotation>")
        draw_scene(index).save(tmp_path / f"{index}.jpg")
    stored = Partitions.from_dataset(read_dataset(tmp_path, "voc-1-based"))
    with pytest.raises(UserError, match=r"now read differently.*--format voc-1-based"):
        Partitions.restore(read_dataset(tmp_path), stored.split, stored.fingerprint)
