"""Sampling the training images of each pass, and the validation subset."""

from functools import lru_cache

import numpy as np

from detection.data import Dataset, Instances

MAX_BACKGROUND_FRACTION = 0.25  # of a sample of images, if most images have no objects
MAX_IMBALANCE = 30  # a class that is rarer than this, relative to the typical class, gets no further weight


class ImageSampler:
    """Order the images of each pass, as a pure function of `seed` and the pass index.

    A pass always has as many positions as there are images. If images with no object exceed `max_background` of them,
    each pass draws a different subset of those, and repeats the other images to fill its positions. With `weights`,
    the images with objects share their positions in proportion to them.
    """

    def __init__(
        self, has_objects: np.ndarray, max_background: float, seed: list[int], weights: np.ndarray | None = None
    ) -> None:
        self.has_objects = has_objects
        self.seed = seed
        self.weights = weights
        self.background_count = int(max_background * len(has_objects))
        self.is_uniform = weights is None and self.background_count >= np.count_nonzero(~has_objects)
        self.get_order = lru_cache(maxsize=2)(self._compute_order)

    def draw_images(self, pass_index: int, count: int, rng: np.random.Generator) -> list[int]:
        """Draw image indices at random, each as often as the pass holds it."""
        positions = rng.integers(len(self.has_objects), size=count)
        return (positions if self.is_uniform else self.get_order(pass_index)[positions]).tolist()

    def _compute_order(self, pass_index: int) -> np.ndarray:
        rng = np.random.default_rng([*self.seed, pass_index])
        order = rng.permutation(len(self.has_objects))
        if self.is_uniform:
            return order
        background = order[~self.has_objects[order]][: self.background_count]
        foreground = order[self.has_objects[order]]
        position_count = len(order) - len(background)
        if self.weights is None:
            foreground = np.resize(foreground, position_count)
        else:
            # Systematic sampling keeps each image's count within one of its expected value.
            cumulative_weights = self.weights[foreground].cumsum()
            quantiles = (np.arange(position_count) + rng.random()) / position_count * cumulative_weights[-1]
            foreground = foreground[np.searchsorted(cumulative_weights, quantiles)]
        return rng.permutation(np.concatenate([background, foreground]))


def compute_balancing_weights(objects: Instances, exponent: float) -> np.ndarray:
    """Return each image's sampling weight: the sum of its classes' inverse image counts, raised to `exponent`."""
    image_indices, labels = find_image_classes(objects)
    image_counts = np.bincount(labels)
    # The bound keeps a class with a few images, such as a misspelled one, from dominating the run.
    image_counts = np.maximum(image_counts, np.median(image_counts[labels]) / MAX_IMBALANCE)
    return np.bincount(image_indices, 1 / image_counts[labels], objects.image_count) ** exponent


def find_image_classes(objects: Instances) -> tuple[np.ndarray, np.ndarray]:
    """Return the image indices and the labels of all distinct pairs of an image and a class that occurs in it."""
    class_count = objects.labels.max() + 1
    return np.divmod(np.unique(objects.image_indices * class_count + objects.labels), class_count)


def select_stratified_subset(dataset: Dataset, image_count: int) -> np.ndarray:
    """Return the indices of `image_count` images, evenly spaced in the order of each image's rarest class.

    Background images make up at most MAX_BACKGROUND_FRACTION of it if there are enough others, since AP needs objects.
    """
    objects = dataset.get_objects()
    class_counts = np.bincount(objects.labels, minlength=len(dataset.class_names))
    rarity_ranks = class_counts.argsort(kind="stable").argsort()
    strata = np.full(len(dataset), len(class_counts))  # images with no object come last
    np.minimum.at(strata, objects.image_indices, rarity_ranks[objects.labels])
    order = np.lexsort([objects.counts_per_image, strata])
    foreground, background = np.split(order, [np.count_nonzero(objects.counts_per_image)])
    background_count = int(image_count * min(MAX_BACKGROUND_FRACTION, len(background) / len(dataset)))
    foreground_count = min(len(foreground), image_count - background_count)
    selected = [
        _select_evenly(foreground, foreground_count),
        _select_evenly(background, image_count - foreground_count),
    ]
    return np.sort(np.concatenate(selected))


def _select_evenly(indices: np.ndarray, count: int) -> np.ndarray:
    return indices[np.arange(count) * len(indices) // max(1, count)]
