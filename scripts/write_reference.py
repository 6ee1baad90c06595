"""Writes docs/reference/ from docstrings and help texts. A test checks that it is current."""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click

import tuner
from tuner.cli.main import main
from tuner.space.size import Named

FOLDER = Path(__file__).parent.parent / "docs" / "reference"
SECTIONS = {
    "Tuning": "search search_many tune Result Results Trial Rule",
    "A space from one line": "elementwise reduce stencil",
    "Declaring a space": "define In Out InOut Scalar Local Image Sampler Space Buffer Launch "
    "Split Pitch init",
    "Using the winners": "load Tuned Stream best Found export Exported check Checked",
    "Devices and built-in spaces": "devices Device spaces probe Probe",
    "Stored results": "compare Comparison report import_ Imported replay Replay read_trials",
    "Errors": "CltuneError RequestError NotTunedError Interrupted",
}
METHODS = {
    "Result": ["details", "to_pandas"],
    "Results": ["details", "to_pandas"],
    "Tuned": ["__call__", "empty", "map", "stream"],
    "Stream": ["write", "read"],
    "Comparison": ["details"],
    "Replay": ["share"],
}
PYTHON = """# Python reference

The public names are those on this page. Submodules are internal. `help(tuner.search)` shows the
same text, and `scripts/write_reference.py` writes this page from it.

Wherever a shape is given, a list is as good as a tuple. An argument of the wrong type raises a
`RequestError` that names it. The examples start from:

```python
import numpy as np

import tuner
```"""
COMMANDS = """# Command reference

`cltune COMMAND --help` shows the same text, and `scripts/write_reference.py` writes this page from
it. [Install](../install.md) says how `--device` picks a device."""
OPERATIONS = """# Reference of the built-in operations

[Call a built-in operation](../operations.md) shows how to use them. `scripts/write_reference.py`
writes this page from the files in `search_spaces/`.

`--size` sets the dimensions. `1080x1920` fills them in order, and an optional one needs its name,
as in `1080x1920,channels=3`. A search tunes the parameters, and `--set vec=4,8` limits one to some
of its values. Not every combination is allowed at every size and on every device."""


def parts(thing: Any) -> dict[str, str]:
    """The docstring's sections by heading. The text before them is under ""."""
    pieces = re.split(r"^(Args|Attributes|Example):\n", f"{inspect.getdoc(thing)}\n", flags=re.M)
    texts = (textwrap.dedent(piece).strip() for piece in pieces[::2])
    return dict(zip(["", *pieces[1::2]], texts, strict=True))


def entries(section: str) -> dict[str, str]:
    """An entry goes on in the indented lines below it."""
    return dict(line.split(": ", 1) for line in re.sub(r"\n +", " ", section).splitlines())


def table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in (head, *rows)]
    lines.insert(1, " | ".join("---" for _ in head))
    return "\n".join(f"| {line} |" for line in lines)


def code(words: Iterable[object]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def signature(name: str, thing: Any) -> str:
    declared = inspect.signature(thing)
    shown = [
        p.replace(annotation=p.empty) for p in declared.parameters.values() if p.name != "self"
    ]
    text = f"{name}{inspect.Signature(shown)}"
    if inspect.isfunction(thing):
        returned = inspect.formatannotation(declared.return_annotation)
        text += " -> " + re.sub(r"(\w+\.)+", "", returned)
    return textwrap.fill(text, 100, initial_indent="    ", subsequent_indent="        ")


def describe(name: str, thing: Any, level: str = "###") -> Iterator[str]:
    sections = parts(thing)
    yield f"{level} `{name}`"
    if "Args" in sections or inspect.isfunction(thing):
        yield signature(name, thing)
    yield sections[""]
    for heading, column in (("Args", "Argument"), ("Attributes", "Attribute")):
        if heading in sections:
            rows = ([f"`{key}`", text] for key, text in entries(sections[heading]).items())
            yield table([column, "Meaning"], rows)
    if "Example" in sections:
        yield f"```python\n{sections['Example']}\n```"


def python_page() -> Iterator[str]:
    yield PYTHON
    for title, names in SECTIONS.items():
        yield f"## {title}"
        for name in names.split():
            thing = getattr(tuner, name)
            yield from describe(f"tuner.{name}", thing)
            for method in METHODS.get(name, ()):
                yield from describe(f"{name}.{method}", getattr(thing, method), "####")


def paragraphs(help: str | None) -> Iterator[str]:
    """Click leaves a paragraph as it is if that starts with a backspace."""
    for paragraph in filter(None, inspect.cleandoc(help or "").split("\n\n")):
        if paragraph.startswith("\b\n"):
            yield textwrap.indent(paragraph.removeprefix("\b\n"), "    ")
        else:
            yield textwrap.fill(paragraph, 100, break_on_hyphens=False)


def commands_page() -> Iterator[str]:
    yield COMMANDS
    yield from paragraphs(main.help)
    yield from paragraphs(main.epilog)
    for name, command in main.commands.items():
        context = click.Context(command, info_name=name)
        yield f"## `cltune {name}`"
        yield f"    cltune {name} {' '.join(command.collect_usage_pieces(context))}"
        yield from paragraphs(command.help)
        options = (each for each in command.params if isinstance(each, click.Option))
        records = filter(None, (option.get_help_record(context) for option in options))
        rows = ([f"`{option}`", " ".join(text.split())] for option, text in records)
        yield table(["Option", "Meaning"], rows)
        yield from paragraphs(command.epilog)


def explained(head: list[str], section: str, values: Mapping[str, str]) -> str:
    """A row for each entry, which may have several names. Raises unless each name has an entry."""
    meanings = {tuple(names.split(", ")): text for names, text in entries(section).items()}
    if differing := values.keys() ^ {name for names in meanings for name in names}:
        raise ValueError(f"The space and its file's docstring differ in {sorted(differing)}.")
    rows = []
    for names, text in meanings.items():
        if len({values[name] for name in names}) == 1:
            rows.append([code(names), values[names[0]], text])
        else:
            rows.append([code(names), ". ".join(f"`{x}`: {values[x]}" for x in names), text])
    return table(head, rows)


def operation(space: tuner.Space) -> Iterator[str]:
    dimensions = {name: str(default) for name, default in space.dims.items()}
    for name, default in space.optional_dims.items():
        if isinstance(default, Named):
            dimensions[name] = f"Optional: `{default.names[0]}`, or else {code(default.names[1:])}"
        else:
            dimensions[name] = f"Optional: {default}"
    params = {name: ", ".join(map(str, values)) for name, values in space.params.items()}
    yield f"## `{space.name}`"
    module = importlib.import_module(f"tuner.search_spaces.{space.name}")
    summary, *rest = str(inspect.getdoc(module)).split("\n\n")
    yield summary
    yield f"Inputs: {code(buffer.name for buffer in space.inputs)}. Types: {code(space.dtypes)}."
    for paragraph in rest:
        heading, _, section = paragraph.partition(":\n")
        section = textwrap.dedent(section)
        if heading == "Dimensions":
            yield explained(["Dimension", "Default", "Meaning"], section, dimensions)
        elif heading == "Parameters":
            yield explained(["Parameter", "Values", "Meaning"], section, params)
        elif heading == "Families":
            rows = ([f"`{name}`", text] for name, text in entries(section).items())
            yield table(["`family`", "Meaning"], rows)
        else:
            yield paragraph


def operations_page() -> Iterator[str]:
    yield OPERATIONS
    for space in tuner.spaces():
        yield from operation(space)


def pages() -> dict[str, str]:
    blocks = {"python": python_page(), "commands": commands_page(), "operations": operations_page()}
    return {f"{name}.md": "\n\n".join(own) + "\n" for name, own in blocks.items()}


if __name__ == "__main__":
    for file, text in pages().items():
        (FOLDER / file).write_text(text, encoding="utf-8")
