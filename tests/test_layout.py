"""The package's layers, as docs/architecture.md draws them."""

import ast
from pathlib import Path

import pytest

import speech_datamodule

PACKAGE = Path(speech_datamodule.__file__).parent
# From the top. The names in one layer do not import each other.
LAYERS = [
    ["__init__", "__main__"],
    ["cli"],
    ["recipes", "tools", "huggingface"],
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


def imported(tree):
    """The package's modules that a file imports, as paths. That includes imports in functions and for type checking."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("speech_datamodule"):
            module = Path(*node.module.split(".")[1:])
            yield from [module] if module in TREES else (module / one.name for one in node.names)


def test_imports_point_downward():
    assert {path.parts[0] for path in TREES if len(path.parts) > 1} - {"conf"} <= DEPTH.keys()
    pairs = {(path.parts[0], other.parts[0]) for path, tree in TREES.items() for other in imported(tree)}
    upward = [(one, other) for one, other in pairs if one != other and DEPTH.get(other, 99) <= DEPTH.get(one, 98)]
    assert len(pairs) > 50 and upward == []


def test_no_files_import_each_other_in_a_circle():
    left = {path: set(imported(tree)) for path, tree in TREES.items()}
    while ends := [path for path, others in left.items() if not others & left.keys()]:
        for path in ends:
            del left[path]
    assert left == {}


def test_nothing_below_the_adapter_imports_lightning():
    def libraries(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [one.name for one in node.names]
                yield from (name.partition(".")[0] for name in names)

    users = {path.parts[0] for path, tree in TREES.items() if "lightning" in libraries(tree)}
    assert "lightning" in users and all(DEPTH[name] <= DEPTH["lightning"] for name in users)


def test_the_built_in_tasks_use_only_documented_members_of_what_they_are_given():
    given = {"split": speech_datamodule.Split, "planner": speech_datamodule.Planner, "row": speech_datamodule.Row}
    used = {
        (ast.unparse(node.value).removeprefix("self."), node.attr)
        for path, tree in TREES.items()
        if path.parts[0] == "tasks" and path.name not in ("reader", "files", "fairseq")
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
    }
    members = [(name, member) for name, member in used if name in given]
    assert len(members) > 25
    assert [(name, member) for name, member in members if not is_documented(given[name], member)] == []


@pytest.mark.parametrize("name", ["Task", "Split", "Planner", "Report"])
def test_every_public_member_of_the_task_contract_is_documented(name):
    cls = getattr(speech_datamodule, name)
    assert [member for member in dir(cls) if member[0] != "_" and not is_documented(cls, member)] == []


def is_documented(cls, member):
    return f"`{member}`" in cls.__doc__ or f" {member}: " in cls.__doc__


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
