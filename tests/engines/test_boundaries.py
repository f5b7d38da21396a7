import ast
from collections import Counter
from pathlib import Path

import weight_loader as wl

PACKAGE = Path(wl.__file__).parent
NODES = {file: list(ast.walk(ast.parse(file.read_text()))) for file in PACKAGE.rglob("*.py")}


def defined(node):
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    if isinstance(getattr(node, "ctx", None), ast.Store):
        return getattr(node, "attr", None) or getattr(node, "id", None)
    return None


def test_no_engine_uses_a_private_name_of_another_layer():
    engines = [file for file in NODES if PACKAGE / "engines" in file.parents]
    names = {defined(node) for file in NODES.keys() - engines for node in NODES[file]}
    private = {name for name in names if name and name.startswith("_") and name[1:2] != "_"}
    assert "_catalog" in private
    used = []
    for file, node in [(engine, found) for engine in engines for found in NODES[engine]]:
        if isinstance(node, ast.ImportFrom) and node.level:
            imported = [*(node.module or "").split("."), *(alias.name for alias in node.names)]
            used += [(file.name, name) for name in imported if name.startswith("_")]
        elif isinstance(node, ast.Attribute) and node.attr in private:
            used += [(file.name, node.attr)] if ast.unparse(node.value) != "self" else []
    assert not used


def test_a_class_name_means_one_thing():
    classes = Counter(n.name for nodes in NODES.values() for n in nodes if type(n) is ast.ClassDef)
    assert [name for name, count in classes.items() if count > 1] == []
