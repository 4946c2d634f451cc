"""The formats of labeling tools and dataset hosts, which are read but not written."""

from detection.data.discovery.file_index import FileIndex
from detection.data.formats import bdd100k, createml, csv_table, cvat, huggingface, kitti, label_studio, labelme, via
from detection.data.formats.reader import FormatReader

TOOL_FORMATS = {
    reader.name: reader
    for reader in (
        FormatReader("cvat", (".xml",), cvat.SIGNATURE.search, cvat.read_annotations),
        FormatReader("labelstudio", (".json",), label_studio.SIGNATURE.search, label_studio.read_annotations),
        FormatReader(
            "labelme", (".json",), labelme.SIGNATURE.search, labelme.read_annotations, HAS_FILE_PER_IMAGE=True
        ),
        FormatReader("createml", (".json",), createml.SIGNATURE.search, createml.read_annotations),
        FormatReader("huggingface", (".jsonl",), huggingface.SIGNATURE.search, huggingface.read_annotations),
        FormatReader("via", (".csv", ".tsv", ".json"), via.SIGNATURE.search, via.read_annotations),
        FormatReader("bdd100k", (".json",), bdd100k.SIGNATURE.search, bdd100k.read_annotations),
        FormatReader("kitti", (".txt",), kitti.SIGNATURE.search, kitti.read_annotations, HAS_FILE_PER_IMAGE=True),
        FormatReader("csv", (".csv", ".tsv"), csv_table.has_box_header, csv_table.read_annotations),
    )
}


def has_tool_format(file_index: FileIndex) -> bool:
    """Return whether any indexed file is in one of `TOOL_FORMATS`."""
    return any(reader.find_files(file_index) for reader in TOOL_FORMATS.values())
