"""Values of `DatasetIssue.action` that several modules use.

`check --json` writes these strings, so their text must not change. Code compares the constants, never the text.
"""

SKIPPED_ACTION = "left out"  # the image or file is not in the dataset
IGNORED_ACTION = "passed over"  # part of an annotation is not read, and its image is kept
SKIPPED_IN_TRAINING_ACTION = "left out of training"
BACKGROUND_ACTION = "kept as background"
REJECTED_ACTION = "refused until it is corrected or removed"  # makes `read_dataset` raise AnnotationParseError
