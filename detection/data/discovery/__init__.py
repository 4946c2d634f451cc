"""Discovery: the steps from a directory to explicit annotation sources, which the formats' readers take as input.

1. `file_index` lists the files, and infers partitions from directory names.
2. `format_selection` chooses the annotation format, and finds its files.
3. `label_pairing` and `partition_lists` give those files their images and partitions. The result is a `sources.Layout`.
4. `path_resolver` resolves the image names inside annotation files and partition lists.
5. `predefined_splits` validates the partitions of the dataset that was read.

`layouts.read_dataset` runs these steps. A sources.yaml states the results of steps 2 and 3 itself: `sources_file` reads
one, and `sources_drafts` formats a draft for the error message when a layout is ambiguous.

Discovery is closed: add no further heuristics. A new layout is a format that its own files identify, or a sources.yaml.
"""
