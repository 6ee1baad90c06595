"""The code keeps to the table on the architecture page."""

import ast
import re
import subprocess
import sys

from support import ROOT

import tuner

PAGE = (ROOT / "docs" / "architecture.md").read_text()
ROWS = re.findall(r"^\| (`.*?) \|.*\|(.*)\|$", PAGE[PAGE.index("| Part") :].split("\n\n")[0], re.M)
PARTS = [part for parts, _ in ROWS for part in re.findall(r"`(\w+)`", parts)]
OWNERS = {name: parts.strip("`") for parts, names in ROWS for name in re.findall(r"`(\w+)`", names)}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_go_one_way():
    files = [
        path
        for path in (ROOT / "tuner").rglob("*.py")
        if path.parent.name != "tuner" or path.name[0] != "_"
    ]
    parts = {path: path.relative_to(ROOT / "tuner").parts[0].removesuffix(".py") for path in files}
    assert set(parts.values()) == set(PARTS)
    strays = []
    for path, part in parts.items():
        allowed = PARTS[: PARTS.index(part) + 1]
        for package, *inner in imports(path):
            upward = package == "tuner" and part != "cli" and not (inner and inner[0] in allowed)
            if upward or OWNERS.get(package, part) != part:
                strays.append(f"{path.relative_to(ROOT)} imports {'.'.join([package, *inner])}")
    assert strays == []


def test_built_in_spaces_use_the_public_interface_alone():
    names = [name for path in (ROOT / "search_spaces").glob("*.py") for name in imports(path)]
    inner = {name[1] for name in names if name[0] == "tuner" and len(name) > 1}
    assert inner <= {*tuner.__all__, "search_spaces"}


def test_importing_loads_none_of_those_libraries():
    program = "import sys, tuner; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-Pc", program], capture_output=True, text=True).stdout
    assert "tuner" in loaded.split()
    assert OWNERS.keys().isdisjoint(loaded.split())
