"""The code keeps to the table on the architecture page."""

import ast
import graphlib
import re
import subprocess
import sys
import tomllib

import pytest
from support import ROOT

import tuner

PAGE = (ROOT / "docs" / "architecture.md").read_text()
ROWS = re.findall(r"^\| (`.*?) \|.*\|(.*)\|$", PAGE[PAGE.index("| Part") :].split("\n\n")[0], re.M)
PARTS = [part for parts, _ in ROWS for part in re.findall(r"`(\w+)`", parts)]
OWNERS = {name: parts.strip("`") for parts, names in ROWS for name in re.findall(r"`(\w+)`", names)}

DYNAMIC_IMPORTS = ("import_module", "__import__")
# All that is loaded by a computed name: public names, folders of data, built-in spaces, children.
COMPUTED_IMPORTS = [
    ("__init__.py", "f'tuner.{_MODULE_OF[name]}'"),
    ("folders.py", "f'tuner.{name}'"),
    ("registry.py", "f'tuner.search_spaces.{name}'"),
    ("processes.py", "sys.argv[1]"),
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*(node.module or "").split("."), alias.name] for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(DYNAMIC_IMPORTS):
            yield from imported_by_a_call(path, node.args[0])


def imported_by_a_call(path, name):
    if isinstance(name, ast.Constant):
        yield name.value.split(".")
    else:
        assert (path.name, ast.unparse(name)) in COMPUTED_IMPORTS, f"{path} hides an import"


def test_an_import_by_importlib_is_seen(tmp_path):
    (file := tmp_path / "low.py").write_text('importlib.import_module("tuner.cli.main")')
    assert [*imports(file)] == [["tuner", "cli", "main"]]
    file.write_text('import_module("tuner." + name)')
    with pytest.raises(AssertionError, match="hides an import"):
        list(imports(file))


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


def test_there_is_no_import_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "tuner").rglob("*.py")
    }

    def module_of(parts):
        return next((name for n in (9, -1) if (name := ".".join(parts[:n])) in modules), None)

    graph = {name: {*map(module_of, imports(path))} - {None} for name, path in modules.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("tuner.space.plan") < order.index("tuner.tuning.api")


def test_no_public_name_hides_a_package():
    assert set(tuner.__all__).isdisjoint([*PARTS, "results", "templates", "search_spaces"])
    for name in tuner.__all__:
        assert getattr(tuner, name).__name__ == name


def test_each_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = (path.parent.relative_to(ROOT) for path in (ROOT / "tuner").rglob("__init__.py"))
    assert {".".join(folder.parts) for folder in folders} <= {*listed}


def test_the_tests_mirror_the_packages():
    packages = {part for part in PARTS if (ROOT / "tuner" / part).is_dir()}
    folders = {path.parent.name for path in (ROOT / "tests").glob("*/test_*.py")}
    # What differs between systems is tested on each of them.
    assert folders - {"compatibility", "portable", "search_spaces"} == packages - {"system"}


def test_the_files_that_the_page_names_exist():
    named = re.findall(r"`((?:\w+/)+\w+\.\w+)`", PAGE)
    assert len(named) > 15
    assert [n for n in named if not ((ROOT / "tuner" / n).exists() or (ROOT / n).exists())] == []


def test_built_in_spaces_use_the_public_interface_alone():
    used = set()
    for path in (ROOT / "search_spaces").glob("*.py"):
        # One computes the grids of shipped templates, and the other tests a vendor's instructions.
        helpers = (["space", "built_in_geometry"], ["measure", "driver_queries"])
        own = (x for x in imports(path) if x[1:3] not in helpers)
        used |= {name[1] for name in own if name[0] == "tuner" and len(name) > 1}
        nodes = (x for x in ast.walk(ast.parse(path.read_text())) if isinstance(x, ast.Attribute))
        used |= {node.attr for node in nodes if ast.unparse(node.value) == "tuner"}
    assert {"Space", "Buffer", "Launch"} <= used <= set(tuner.__all__)


def test_importing_loads_none_of_those_libraries():
    program = "import sys, tuner; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-Pc", program], capture_output=True, text=True).stdout
    assert "tuner" in loaded.split()
    assert OWNERS.keys().isdisjoint(loaded.split())
