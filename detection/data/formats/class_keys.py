"""Finding the key that contains an object's class, in formats whose keys the user chooses."""

from collections.abc import Collection

# Names take precedence over ids, which need a class list.
CLASS_KEYS = (
    "category_name",
    "category_names",
    "class_name",
    "class_names",
    "label_name",
    "label_names",
    "category",
    "categories",
    "label",
    "labels",
    "category_id",
    "category_ids",
    "class",
    "classes",
    "class_label",
    "class_labels",
    "class_id",
    "class_ids",
    "name",
)


def find_class_key(keys: Collection[str]) -> str | None:
    """Return the one of `keys` that contains the class, or None if `keys` is empty.

    Raises:
        ValueError: If none of `keys` is in `CLASS_KEYS`, since any of them may contain the class.
    """
    keys_by_lowercase = {key.lower(): key for key in keys}
    for class_key in CLASS_KEYS:
        if class_key in keys_by_lowercase:
            return keys_by_lowercase[class_key]
    if keys:
        names = ", ".join(map(ascii, sorted(keys)))
        raise ValueError(
            f"none of the keys {names} is recognized as the object's class; "
            "rename the key that contains the class to 'category', or add a 'category' key"
        )
    return None
