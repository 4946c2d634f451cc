"""The types of the metric dictionaries. Their keys are those of `evaluate --json`, so they must not be renamed.

Rates and APs are fractions from 0 to 1, and None where they are undefined.
"""

from typing import NotRequired, TypedDict

type Interval = list[float]  # the low and high bounds of a 95% confidence interval


class RateMetrics(TypedDict):
    loc_err: float | None
    clf_err: float | None
    det_err: float | None
    loc_precision: float | None
    loc_recall: float | None
    det_precision: float | None
    det_recall: float | None


class BestThresholdMetrics(RateMetrics):
    threshold: float


class GroupMetrics(RateMetrics):
    """The metrics of one class or one object size. Only a class has APs."""

    counts: dict[str, int]
    voc_ap: NotRequired[float | None]
    voc07_ap: NotRequired[float | None]
    coco_ap: NotRequired[float | None]


class CocoCap(TypedDict):
    """COCO's limit on the predictions per image and class, and its effect."""

    max_detections: int
    predictions_left_out: int
    uncapped_ap: float | None


class Metrics(RateMetrics):
    """The summary of an evaluation. The COCO keys are absent if it ran with `with_coco=False`."""

    images: int
    voc_map: float | None
    voc07_map: float | None
    threshold: float
    threshold_tuned_on: str | None
    iou_threshold: float
    ignore_difficult: bool
    counts: dict[str, int]
    task: NotRequired[str]  # obb or mask; absent for plain boxes
    coco_ap: NotRequired[float | None]
    coco: NotRequired[dict[str, float | None]]
    coco_cap: NotRequired[CocoCap]


class ConfusionMatrix(TypedDict):
    """Rows are ground-truth classes and columns are predicted classes, with the background last."""

    classes: list[str]
    cells: list[list[int]]  # row, column and count of each nonzero cell
    matrix: list[list[int]] | None


class DetailedMetrics(Metrics):
    """The summary with its confidence intervals and breakdowns."""

    intervals: dict[str, Interval | None]
    resampled_groups: int
    best: BestThresholdMetrics
    errors: dict[str, int]
    error_gains: dict[str, float | None]  # the increase in mAP50 from fixing each type of error alone
    per_size: dict[str, GroupMetrics]
    per_class: dict[str, GroupMetrics]
    confusion: ConfusionMatrix


class SliceMetrics(RateMetrics):
    """The metrics of one slice of the images."""

    images: int
    voc_map: float | None
    coco_ap: NotRequired[float | None]
    counts: dict[str, int]
    intervals: dict[str, Interval | None]
    resampled_groups: int
    p_value: float  # of being worse than the other images, adjusted for the number of slices
    worse: bool


class Difference(TypedDict):
    difference: float | None  # b − a
    interval: Interval | None
    better: str | None  # the name of the better source, if the difference is significant


class Comparison(TypedDict):
    """The difference in each metric between the sources named `a` and `b`."""

    a: str
    b: str
    differences: dict[str, Difference]
    slices: NotRequired[dict[str, dict[str, Difference]]]
