"""The rules of docs/architecture.md that can be checked on the syntax of the source, and the dependency pins."""

import ast
import re
import tomllib
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PROJECT_DIRECTORY = Path(__file__).parents[1]
# These import from the top of the order, to provide `detection.load` and `python -m detection`.
ENTRY_POINTS = ("detection", "detection.__main__")
# The only modules that may index an array by the column numbers of xyxy, score and label. Others use `Instances`.
COLUMN_INDEXING_MODULES = (
    "detection.structures",
    # The raw outputs of a network or of its ONNX graph
    "detection.models.strata",
    "detection.models.yolov2",
    "detection.exporting.onnx_export",
    "detection.inference.onnx_network",
    # The fields of a YOLO label file
    "detection.data.formats.yolo_keypoints",
)


@pytest.fixture(scope="module")
def syntax_trees():
    """Return the syntax tree of each source module, by its dotted name."""
    trees = {}
    for package in ("splits", "detection"):
        for path in (PROJECT_DIRECTORY / package).rglob("*.py"):
            parts = path.relative_to(PROJECT_DIRECTORY).with_suffix("").parts
            trees[".".join(parts).removesuffix(".__init__")] = ast.parse(path.read_bytes())
    assert len(trees) > 100
    return trees


@pytest.fixture(scope="module")
def import_graph(syntax_trees):
    """Return the project's modules that each module imports."""
    return {
        module: set(find_imports(tree, syntax_trees)) & syntax_trees.keys()
        for module, tree in syntax_trees.items()
        if module not in ENTRY_POINTS
    }


def find_imports(tree, project_modules):
    """Yield the name of each module that `tree` imports, including inside functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"line {node.lineno} has a relative import, which these tests do not resolve"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in project_modules else node.module


def get_package(module):
    """Return the name that the import order uses for a module's package: `data` for `detection.data.images`."""
    return module.removeprefix("detection.").split(".")[0]


def read_import_order():
    """Return the package names in docs/architecture.md's line `cli → api → ...`. Each imports only from later ones."""
    text = (PROJECT_DIRECTORY / "docs/architecture.md").read_text(encoding="utf-8")
    (line,) = re.findall(r"^cli → .*", text, re.MULTILINE)
    return line.split(" → ")


def test_packages_import_in_the_documented_order(import_graph):
    order = read_import_order()
    assert sorted(order) == sorted({get_package(module) for module in import_graph})
    # Any package of `detection` may import its top level, for `__version__`.
    order.insert(order.index("splits"), "detection")
    violations = [
        f"{module} imports {imported}"
        for module, imports in import_graph.items()
        for imported in imports
        if order.index(get_package(imported)) < order.index(get_package(module))
    ]
    assert violations == []


def test_imports_have_no_cycle(import_graph):
    sorted_modules = set(TopologicalSorter(import_graph).static_order())  # raises CycleError
    assert sorted_modules >= import_graph.keys()


def test_only_the_cli_parses_arguments_and_prints(syntax_trees):
    for module, tree in syntax_trees.items():
        if get_package(module) not in ("cli", "splits"):
            names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
            names.update(find_imports(tree, syntax_trees))
            assert not names & {"print", "argparse", "resource"}, module


def find_column_indexing(tree):
    """Yield each expression that indexes a last axis at 4 or 5: `rows[:, 4]`, `rows[..., :4]`, `rows[mask, 5:]`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Tuple):
            column = node.slice.elts[-1]
            bounds = [column.lower, column.upper] if isinstance(column, ast.Slice) else [column]
            if any(isinstance(bound, ast.Constant) and bound.value in (4, 5) for bound in bounds):
                yield ast.unparse(node)


def test_column_indexing_is_recognized():
    tree = ast.parse("rows[:, 4]; rows[..., :4]; rows[mask, 5:]; xyxy[:, 2:]; xyxy[:, 3]; names[:5]")
    assert list(find_column_indexing(tree)) == ["rows[:, 4]", "rows[..., :4]", "rows[mask, 5:]"]


def test_objects_are_not_indexed_by_column_number(syntax_trees):
    violations = [
        f"{module}: {expression}"
        for module, tree in syntax_trees.items()
        if not module.startswith(COLUMN_INDEXING_MODULES)
        for expression in find_column_indexing(tree)
    ]
    assert violations == []


def test_every_direct_dependency_is_pinned():
    project = tomllib.loads((PROJECT_DIRECTORY / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = list(project["dependencies"])
    for extra_requirements in project["optional-dependencies"].values():
        requirements += extra_requirements
    declared_names = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
    pins = (PROJECT_DIRECTORY / "requirements.txt").read_text(encoding="utf-8")
    assert set(re.findall(r"^([\w-]+)==", pins, re.MULTILINE)) == declared_names
