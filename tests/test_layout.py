"""The package's layers, as docs/architecture.md draws them."""

import ast
from pathlib import Path

import speech_datamodule

PACKAGE = Path(speech_datamodule.__file__).parent
# From the top. The names in one layer do not import each other.
LAYERS = [
    ["__init__", "__main__"],
    ["cli"],
    ["recipes", "tools"],
    ["lightning"],
    ["loader"],
    ["tasks"],
    ["pipeline"],
    ["frontend"],
    ["state"],
    ["workers"],
    ["corpus"],
    ["text"],
    ["formats"],
    ["table", "plan", "features"],
    ["storage"],
    ["native", "config"],
    ["util"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
TREES = {path.relative_to(PACKAGE).with_suffix(""): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def imported(tree, *, at_run_time=False):
    """The package's modules that a file imports, as paths."""
    for node in tree.body if at_run_time else ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("speech_datamodule"):
            module = Path(*node.module.split(".")[1:])
            yield from [module] if module in TREES else (module / one.name for one in node.names)


def test_imports_point_downward():
    assert {path.parts[0] for path in TREES if len(path.parts) > 1} - {"conf"} <= DEPTH.keys()
    pairs = {(path.parts[0], other.parts[0]) for path, tree in TREES.items() for other in imported(tree)}
    upward = [(one, other) for one, other in pairs if one != other and DEPTH.get(other, 99) <= DEPTH.get(one, 98)]
    assert len(pairs) > 50 and upward == []


def test_no_files_import_each_other_in_a_circle():
    left = {path: set(imported(tree, at_run_time=True)) for path, tree in TREES.items()}
    while ends := [path for path, others in left.items() if not others & left.keys()]:
        for path in ends:
            del left[path]
    assert left == {}


def private_members(tree):
    """Those that a file defines, and those that it uses on another object than `self`."""
    nodes = list(ast.walk(tree))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1]]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    defined |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    return defined, {node.attr for node in attributes if ast.unparse(node.value) not in ("self", "cls", "super()")}


def test_no_folder_reaches_into_the_private_members_of_another():
    members = {path: private_members(tree) for path, tree in TREES.items()}
    reached = [
        (str(path), name)
        for path, (_, used) in members.items()
        for name in used
        if (homes := {other.parts[0] for other, (defined, _) in members.items() if name in defined})
        and path.parts[0] not in homes
    ]
    assert reached == []
