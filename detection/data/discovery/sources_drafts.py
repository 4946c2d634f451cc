"""Format a draft sources.yaml, which an error message offers for editing when discovery step 3 is ambiguous."""

from collections.abc import Mapping, Sequence

import yaml

from detection.data.discovery.file_index import FileIndex, group_by_directory
from detection.data.discovery.sources import AnnotationSource

SOURCES_FILE_VERSION = 1
MAX_DRAFTED_SOURCES = 50


def format_sources_draft(
    file_index: FileIndex,
    format: str,
    sources: Sequence[AnnotationSource],
    options: Mapping[str, object] = {},
    comment: str = "",
) -> str:
    """Return the YAML text that describes `sources`, each with `format` and the keys in `options`."""
    entries = [
        {
            "format": format,
            "annotations": source.annotations or ".",
            "images": source.images or ".",
            "partition": source.partition or "",
            **options,
        }
        for source in sources[:MAX_DRAFTED_SOURCES]
    ]
    directories = list(group_by_directory(file_index.images))[:MAX_DRAFTED_SOURCES] or [""]
    comments = [
        f"Images are in: {', '.join(repr(directory or '.') for directory in directories)}",
        "A partition is train, val, test or empty.",
        *comment.splitlines(),
    ]
    if len(sources) > MAX_DRAFTED_SOURCES:
        comments.append(
            f"This draft omits {len(sources) - MAX_DRAFTED_SOURCES:,} more sources. Add them in the same way."
        )
    content = {"stratadet_sources": SOURCES_FILE_VERSION, "root": str(file_index.root.absolute()), "sources": entries}
    document = yaml.dump(content, Dumper=_DraftDumper, sort_keys=False, allow_unicode=True, width=1000)
    return "".join(f"# {line}\n" for line in comments) + document


class _DraftDumper(yaml.SafeDumper):
    """Write a tuple on one line, and in full wherever it is repeated."""

    def ignore_aliases(self, data: object) -> bool:
        """Disable PyYAML's anchors and aliases (&id001, *id001), since a user edits each source separately."""
        return True


_DraftDumper.add_representer(
    tuple, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=True)
)
