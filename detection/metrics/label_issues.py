"""Likely annotation errors, found by comparing the annotations with out-of-sample predictions.

A confidence score alone says little, since the rate of false positives differs between datasets. So each disagreement
is ranked by a likelihood ratio: how often a real annotation error gives evidence this strong, against how often this
model does on these data.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

from detection.data import Instances
from detection.structures.overlaps import Similarity, compute_box_iou, find_overlapping_pairs

ISSUE_TYPES = ("wrong_class", "missing", "spurious", "misplaced")
NO_ROW = -1
MIN_IOU = 0.1  # of two boxes that may mark one object. Up to twice this, they may also be adjacent objects
MATCH_IOU_RANGE = (0.4, 0.65)  # over which the quality of a match rises from 0 to 1
PRIOR_ERROR_RATE = 0.003  # the assumed fraction of the annotations that have each type of issue
MIN_ISSUE_SCORE = 0.004  # slightly above the prior
MIN_CALIBRATION_OBJECTS = 200  # a class with fewer objects is calibrated in a pool with the other rare classes
RARE_CLASS_POOL = -1


class LabelIssue(NamedTuple):
    issue_type: str
    score: float
    image_index: int
    gt_row: int  # NO_ROW for a missing annotation
    prediction_row: int  # NO_ROW for a spurious annotation


class _Candidate(NamedTuple):
    issue_type: str
    score: float
    gt_row: int
    prediction_row: int


def find_label_issues(
    ground_truth: Instances, predictions: Instances, similarity: Similarity = compute_box_iou
) -> list[LabelIssue]:
    """Return the issues in descending order of score. No annotation or prediction is part of more than one."""
    issues = []
    used_gt_rows: set[int] = set()
    used_prediction_rows: set[int] = set()
    candidates = _find_candidates(ground_truth, predictions, similarity)
    for issue_type, score, gt_row, prediction_row in sorted(candidates, key=lambda candidate: -candidate.score):
        if gt_row in used_gt_rows or prediction_row in used_prediction_rows:
            continue
        if prediction_row != NO_ROW:
            used_prediction_rows.add(prediction_row)
            image_index = predictions.image_indices[prediction_row]
        if gt_row != NO_ROW:
            used_gt_rows.add(gt_row)
            image_index = ground_truth.image_indices[gt_row]
        issues.append(LabelIssue(issue_type, float(score), int(image_index), int(gt_row), int(prediction_row)))
    return issues


def _find_candidates(ground_truth: Instances, predictions: Instances, similarity: Similarity) -> list[_Candidate]:
    """Score every possible issue, and return those that reach MIN_ISSUE_SCORE. A crowd region is never an issue."""
    gt_count = len(ground_truth)
    is_object = ~ground_truth.crowd
    confidence = predictions.scores / (predictions.scores.max(initial=0) or 1)

    # One value per overlapping pair.
    gt_rows, prediction_rows, overlap = find_overlapping_pairs(
        ground_truth, predictions, MIN_IOU, similarity=similarity
    )
    pair_confidence = confidence[prediction_rows]
    has_same_class = ground_truth.labels[gt_rows] == predictions.labels[prediction_rows]
    max_overlap = _compute_group_max(overlap * is_object[gt_rows], prediction_rows, len(predictions))
    match_quality = np.interp(overlap, MATCH_IOU_RANGE, (0, 1)) * (overlap >= max_overlap[prediction_rows])
    agreement = pair_confidence * match_quality

    # How strongly the model confirms each annotation, and how much of each prediction no annotation explains.
    support = _compute_group_max(agreement * has_same_class, gt_rows, gt_count)
    any_class_support = _compute_group_max(agreement, gt_rows, gt_count)
    unexplained = confidence * (1 - _compute_group_max(match_quality, prediction_rows, len(predictions)))

    frequent_classes = np.flatnonzero(np.bincount(ground_truth.labels[is_object]) >= MIN_CALIBRATION_OBJECTS)
    gt_pools = np.where(np.isin(ground_truth.labels, frequent_classes), ground_truth.labels, RARE_CLASS_POOL)

    def calibrate_evidence(evidence: np.ndarray, labels: np.ndarray, error_evidence: np.ndarray) -> np.ndarray:
        """Convert `evidence` to probabilities. `error_evidence` is what each annotation would give if it were wrong."""
        pools = np.where(np.isin(labels, frequent_classes), labels, RARE_CLASS_POOL)
        probabilities = np.zeros(len(evidence))
        for pool in (RARE_CLASS_POOL, *frequent_classes):
            reference = error_evidence[is_object & (gt_pools == pool)]
            probabilities[pools == pool] = _estimate_error_probability(evidence[pools == pool], reference)
        return probabilities

    # If an annotation were deleted, relabeled or moved, its prediction would remain, as strong as its support is now.
    missing_scores = calibrate_evidence(unexplained, predictions.labels, support)
    spurious_scores = calibrate_evidence((1 - any_class_support) * is_object, ground_truth.labels, np.ones(gt_count))
    # In a cluster of objects, the model also misses real ones.
    spurious_scores *= 1 - _compute_group_max(overlap * has_same_class, gt_rows, gt_count)

    candidates = []
    mean_support = support.sum() / max(1, is_object.sum())
    displacement = unexplained[prediction_rows] * has_same_class * np.interp(overlap, (MIN_IOU, 2 * MIN_IOU), (0, 1))
    for issue_type, pair_evidence in (("wrong_class", agreement * ~has_same_class), ("misplaced", displacement)):
        evidence = (pair_evidence - support[gt_rows]) * is_object[gt_rows]
        # A pair with strong evidence explains a missing and a spurious annotation at once, so it inherits their score.
        is_strong = evidence > np.maximum(pair_confidence, mean_support) / 3
        inherited_scores = np.maximum(missing_scores[prediction_rows], spurious_scores[gt_rows]) * is_strong
        scores = np.maximum(
            calibrate_evidence(evidence, predictions.labels[prediction_rows], support), inherited_scores
        )
        for index in _select_likely_rows(scores, evidence):
            candidates.append(_Candidate(issue_type, scores[index], gt_rows[index], prediction_rows[index]))
    for row in _select_likely_rows(missing_scores, unexplained):
        candidates.append(_Candidate("missing", missing_scores[row], NO_ROW, row))
    for row in _select_likely_rows(spurious_scores, -any_class_support):
        candidates.append(_Candidate("spurious", spurious_scores[row], row, NO_ROW))
    return candidates


def _compute_group_max(values: np.ndarray, groups: np.ndarray, group_count: int) -> np.ndarray:
    """Return the maximum of the non-negative `values` in each group, or 0 for an empty group."""
    maxima = np.zeros(group_count)
    np.maximum.at(maxima, groups, values)
    return maxima


def _select_likely_rows(scores: np.ndarray, evidence: np.ndarray) -> np.ndarray:
    """Return the rows whose score reaches MIN_ISSUE_SCORE, in descending order of evidence."""
    rows = np.flatnonzero(scores >= MIN_ISSUE_SCORE)
    return rows[np.argsort(-evidence[rows], kind="stable")]


def _estimate_error_probability(evidence: np.ndarray, error_evidence: np.ndarray) -> np.ndarray:
    """Return the probability of an annotation error for each value of `evidence`.

    `error_evidence` is a sample of the evidence that real errors give. An isotonic regression over both samples
    estimates their density ratio, which is combined with PRIOR_ERROR_RATE.
    """
    probabilities = np.zeros(len(evidence))
    rows = np.flatnonzero(evidence > 0)
    if not len(rows):
        return probabilities
    error_count = len(error_evidence)
    # Some real errors give weaker evidence than the simulated ones.
    attenuation = np.random.default_rng(0).triangular(0.5, 1.3, 1.3, error_count).clip(max=1)
    order = np.argsort(np.concatenate([error_evidence * attenuation, evidence[rows]]), kind="stable")
    fitted = np.empty(len(order))
    fitted[order] = isotonic_regression(order < error_count).x
    error_fraction = fitted[error_count:]
    weighted_fraction = PRIOR_ERROR_RATE * error_fraction
    tie_breaker = 0.9 + 0.1 * evidence[rows]
    probabilities[rows] = weighted_fraction / (weighted_fraction + 1 - error_fraction) * tie_breaker
    return probabilities
