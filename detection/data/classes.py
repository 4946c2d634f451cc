"""Match the classes of datasets and models by name, and apply --map-classes."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from detection.data.dataset import Dataset, SourceId, get_class_key
from detection.structures.instances import Instances
from detection.utils.errors import UserError, suggest_closest

ClassMap = Sequence[str] | Mapping[str, str | None]  # "old=new" and "dropped=" pairs, or the same as a dict
MAX_LISTED_NAMES = 20
# From VOC's class names to COCO's.
SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
# Separators between words. Those between two digits or at either end are significant: 1-2 is not 12, nor AB- AB.
SEPARATORS = re.compile(r"(?<=[^\W\d_])[\s_/-]+(?=[^\W_])|(?<=\d)[\s_/-]+(?=[^\W\d_])")


class ClassIndex:
    """A lookup from class name to label that ignores letter case, extra whitespace and Unicode form."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._labels = {get_class_key(name): label for label, name in enumerate(self.names)}

    def find(self, name: str) -> int | None:
        """Return the label of `name`, or None if it is unknown."""
        return self._labels.get(get_class_key(name))

    def add(self, name: str) -> int:
        """Return the label of `name`, appending it as a new class if it is unknown."""
        label = self._labels.setdefault(get_class_key(name), len(self.names))
        if label == len(self.names):
            self.names.append(name)
        return label


def match_classes(source_names: Sequence[str], target_names: Sequence[str]) -> dict[int, int]:
    """Map each label of `source_names` to the label of the same class in `target_names`, where there is one.

    Names match exactly, or else up to separators and synonyms. Names that one list keeps apart, such as sofa and
    couch, are never merged.
    """
    source_labels = _index_by_loose_key(source_names)
    target_labels = _index_by_loose_key(target_names)
    matches = {label: target_labels[key] for key, label in source_labels.items() if key in target_labels}
    target_index = ClassIndex(target_names)
    for source_label, name in enumerate(source_names):
        target_label = target_index.find(name)
        if target_label is not None:
            matches[source_label] = target_label
    return dict(sorted(matches.items()))


def align_class_spellings(reference_names: Sequence[str], names: Sequence[str]) -> list[str]:
    """Return `names`, with each that matches one of `reference_names` replaced by that spelling."""
    distinct_names = list(dict.fromkeys(names))
    spellings = {
        distinct_names[label]: reference_names[reference_label]
        for reference_label, label in match_classes(reference_names, distinct_names).items()
    }
    return [spellings.get(name, name) for name in names]


def describe_shared_classes(
    dataset_names: Sequence[str], model_names: Sequence[str], mapped_model_names: Sequence[str]
) -> str:
    """Describe how many of the dataset's classes a model has, and which it names differently.

    `mapped_model_names` holds each of `model_names` after class mapping and spelling alignment.
    """
    shared_names = set(dataset_names) & set(mapped_model_names)
    if len(shared_names) == len(dataset_names):
        description = "all the data's classes"
    else:
        description = f"{len(shared_names):,} of the data's {len(dataset_names):,} classes"
    renamings = [
        f"{old_name} as {new_name}"
        for old_name, new_name in zip(model_names, mapped_model_names, strict=True)
        if new_name in shared_names and old_name != new_name
    ]
    return f"{description} ({format_class_list(renamings)})" if renamings else description


def format_class_list(names: Sequence[str]) -> str:
    """Join the first MAX_LISTED_NAMES of `names` with commas, and count the rest."""
    text = ", ".join(names[:MAX_LISTED_NAMES])
    if len(names) > MAX_LISTED_NAMES:
        text += f" and {len(names) - MAX_LISTED_NAMES:,} more"
    return text


def map_class_names(names: Sequence[str], *class_maps: Sequence[str]) -> list[str]:
    """Apply `class_maps` to `names`, one map after another. A dropped class becomes an empty string."""
    for class_map in class_maps:
        pairs = _parse_class_map(class_map)
        new_names = list(pairs.values())
        distinct_names = list(dict.fromkeys(names))
        renamings = {
            distinct_names[label]: new_names[pair_index]
            for label, pair_index in match_classes(distinct_names, list(pairs)).items()
        }
        names = [renamings.get(name, name) for name in names]
    return list(names)


def validate_class_map(class_map: Sequence[str], *class_lists: Sequence[str]) -> None:
    """Raise UserError if `class_map` names a class in none of `class_lists`, since a typo would have no effect."""
    old_names = list(_parse_class_map(class_map))
    matched_indices = {index for names in class_lists for index in match_classes(names, old_names).values()}
    for index, old_name in enumerate(old_names):
        if index not in matched_indices:
            known_names = list(dict.fromkeys(name for names in class_lists for name in names))
            hint = suggest_closest(old_name, known_names) or f" The classes are {format_class_list(known_names)}."
            raise UserError(f"--map-classes names {old_name!r}, which is not a known class.{hint}")


def remove_class_drops(class_map: Sequence[str], names: Sequence[str]) -> tuple[str, ...]:
    """Return `class_map` without the pairs that drop one of `names`, unless another class is renamed to that name."""
    new_names = list(_parse_class_map(class_map).values())
    retained_pairs = []
    for pair in class_map:
        ((old_name, new_name),) = _parse_class_map([pair]).items()
        if new_name or not match_classes([old_name], names) or match_classes([old_name], new_names):
            retained_pairs.append(pair)
    return tuple(retained_pairs)


def rename_box_classes(
    boxes: Instances, names: Sequence[str], leading_names: Sequence[str] = ()
) -> tuple[Instances, tuple[str, ...]]:
    """Relabel `boxes` by class name, and return them with the new class list, which starts with `leading_names`.

    `names` has the new name of each label, or an empty string to drop its boxes.
    """
    class_index = ClassIndex(leading_names)
    boxes = boxes.remap_labels([class_index.add(name) if name else -1 for name in names])
    return boxes[boxes.labels >= 0], tuple(class_index.names)


def remap_classes(dataset: Dataset, *class_maps: Sequence[str]) -> Dataset:
    """Merge, rename and drop classes. All images stay, and a merged class takes the id of its first member."""
    if not any(class_maps):
        return dataset
    new_names = map_class_names(dataset.class_names, *class_maps)
    boxes, class_names = rename_box_classes(dataset.boxes, new_names)
    if not class_names:
        raise UserError(f"--map-classes drops every class of {dataset.root}. Keep at least one.")
    new_keys = dict(zip(map(get_class_key, dataset.class_names), map(get_class_key, new_names), strict=True))

    def remap_ids(ids_by_key: Mapping[str, SourceId]) -> dict[str, SourceId]:
        return {new_keys[key]: ids_by_key[key] for key in reversed(new_keys) if key in ids_by_key and new_keys[key]}

    class_ids = remap_ids(dict(zip(new_keys, dataset.class_ids, strict=True)))
    return replace(
        dataset,
        boxes=boxes,
        class_names=class_names,
        class_ids=tuple(class_ids[get_class_key(name)] for name in class_names),
        source_class_ids=tuple(map(remap_ids, dataset.source_class_ids)),
        merged_ids={},
    )


def _parse_class_map(class_map: Sequence[str]) -> dict[str, str]:
    """Parse OLD=NEW pairs into a dict from old name to new name."""
    pairs: dict[str, str] = {}
    old_classes = ClassIndex(())
    for pair in class_map:
        old_name, _, new_name = (part.strip() for part in pair.rpartition("="))
        if not old_name:
            raise UserError(f"--map-classes {pair!r} is not valid. Pass OLD=NEW to rename a class, or OLD= to drop it.")
        first_spelling = old_classes.names[old_classes.add(old_name)]
        if pairs.setdefault(first_spelling, new_name) != new_name:
            raise UserError(
                f"--map-classes gives {old_name!r} two new names, {pairs[first_spelling]!r} and {new_name!r}. "
                "Remove one."
            )
    return pairs


def _index_by_loose_key(names: Sequence[str]) -> dict[str, int]:
    """Index labels by a key without separators and synonyms. Omit the keys that several names have."""
    compact_keys = [SEPARATORS.sub("", get_class_key(name)) for name in names]
    keys = [SYNONYMS.get(key, key) for key in compact_keys]
    key_counts = Counter(keys)
    return {key: label for label, key in enumerate(keys) if key_counts[key] == 1}
