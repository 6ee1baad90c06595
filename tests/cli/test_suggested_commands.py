"""A command that a message or a help text suggests must be complete as it stands."""

import ast
import re
import shlex

import pytest
from support import ROOT

from tuner.cli.main import main

COMMAND = rf"cltune (?:{'|'.join(main.commands)})\b"
# In backquotes, after "Run:" and the like, or as a line of an example.
SUGGESTED = re.compile(rf"`({COMMAND}[^`]*)`|(?::  ?|^ *)({COMMAND}.*)", re.M)


def texts(node):
    """Yields each string, with a word in place of each field of an f-string."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(x.value if isinstance(x, ast.Constant) else "FIELD" for x in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    else:
        for child in ast.iter_child_nodes(node):
            yield from texts(child)


def suggested():
    for path in (ROOT / "tuner").rglob("*.py"):
        if not re.search(COMMAND, source := path.read_text()):
            continue
        for text in texts(ast.parse(source)):
            yield from ("".join(groups) for groups in SUGGESTED.findall(text))
    for path in (ROOT / "templates").rglob("*.mako"):
        yield from ("".join(groups) for groups in SUGGESTED.findall(path.read_text()))


def test_each_has_the_options_that_it_needs():
    # That one is computed, and has a test of its own.
    commands = {*suggested()} - {"cltune search FIELD"}
    assert len(commands) > 25
    for command in commands:
        _, name, *arguments = shlex.split(command)
        try:
            options = main.commands[name].make_context(name, arguments).params
        except Exception as error:
            pytest.fail(f"{command}: {error!r}")
        if name == "compare":
            assert options["space"] or (options["probe"] and not options["measure"]), command
