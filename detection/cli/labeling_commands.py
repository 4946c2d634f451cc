"""The commands that open a --save-labels directory in labelImg and Label Studio without changing its labels."""

from pathlib import Path

from detection.cli.options import format_shell_command

LOCAL_IMAGES_URL = "/data/local-files/?d=images"  # relative to Label Studio's document root


def format_labeling_commands(directory: Path, label_format: str, task: str = "box") -> list[str]:
    """Return the lines to print, or none for shapes, or if the images are not in the format's own subdirectory."""
    from detection.data.formats.annotation_writers import CLASS_LIST_NAME, IMAGE_DIRECTORIES, LABEL_DIRECTORIES
    from detection.data.images import IMAGE_SUFFIXES

    if task != "box":  # both tools would discard the shapes, or read a YOLO polygon's first vertices as a box
        return []
    image_directory = directory / IMAGE_DIRECTORIES[label_format]
    suffixes = {path.suffix for path in image_directory.glob("[!.]*") if path.suffix.lower() in IMAGE_SUFFIXES}
    if not suffixes:
        return []
    lines = []
    if label_format != "coco":
        # Without the class file, labelImg numbers classes from its built-in list and overwrites classes.txt.
        label_directory = directory / LABEL_DIRECTORIES[label_format]
        command = ["labelImg", str(image_directory), str(directory / CLASS_LIST_NAME), str(label_directory)]
        lines += ["To correct the labels in labelImg:", f"  {format_shell_command(command)}"]
    if label_format == "yolo":
        # The converter compares suffixes case-sensitively, and silently drops the images that match none.
        lines += _format_label_studio_steps(directory, ["yolo", "-i", str(directory)], ",".join(sorted(suffixes)))
    elif label_format == "coco":
        annotation_files = list(directory.glob("annotations/instances_default*.json"))
        if annotation_files:
            latest_file = max(annotation_files, key=lambda path: (len(path.name), path.name))
            lines += _format_label_studio_steps(directory, ["coco", "-i", str(latest_file)])
    return lines


def _format_label_studio_steps(directory: Path, import_arguments: list[str], suffixes: str = "") -> list[str]:
    """Return the lines that explain how to convert the labels to tasks, and how to serve the images."""
    root = directory.resolve()
    tasks_file = f"{root}-tasks.json"  # inside the directory, it would be read as a second set of labels
    command = ["label-studio-converter", "import", *import_arguments, "-o", tasks_file]
    command += ["--image-root-url", LOCAL_IMAGES_URL]
    if suffixes:
        command += ["--image-ext", suffixes]
    return [
        "To correct the labels in Label Studio:",
        f"  {format_shell_command(command)}",
        "  Start Label Studio with LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true and "
        f"LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT={format_shell_command([str(root)])}, "
        f"and add {root / 'images'} as local storage.",
    ]
