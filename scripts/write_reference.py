"""Writes docs/reference/python.md from the public docstrings. A test checks that the page is current."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tuner

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "python.md"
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
    "Result": ["to_pandas"],
    "Results": ["to_pandas"],
    "Tuned": ["__call__", "empty", "map", "stream"],
    "Stream": ["write", "read"],
    "Replay": ["share"],
}
INTRODUCTION = """# Python reference

The public names are those on this page. Submodules are internal. `help(tuner.search)` shows the
same text, and `scripts/write_reference.py` writes this page from it.

Wherever a shape is given, a list is as good as a tuple. An argument of the wrong type raises a
`RequestError` that names it. The examples start from:

```python
import numpy as np

import tuner
```"""


def parts(thing: Any) -> dict[str, str]:
    """The docstring's sections by heading. The text before them is under ""."""
    pieces = re.split(r"^(Args|Attributes|Example):\n", f"{inspect.getdoc(thing)}\n", flags=re.M)
    texts = (textwrap.dedent(piece).strip() for piece in pieces[::2])
    return dict(zip(["", *pieces[1::2]], texts, strict=True))


def entries(section: str) -> dict[str, str]:
    return dict(line.split(": ", 1) for line in section.splitlines())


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
            rows = (f"| `{key}` | {text} |" for key, text in entries(sections[heading]).items())
            yield "\n".join([f"| {column} | Meaning |", "|---|---|", *rows])
    if "Example" in sections:
        yield f"```python\n{sections['Example']}\n```"


def page() -> str:
    blocks = [INTRODUCTION]
    for title, names in SECTIONS.items():
        blocks.append(f"## {title}")
        for name in names.split():
            thing = getattr(tuner, name)
            blocks += describe(f"tuner.{name}", thing)
            for method in METHODS.get(name, ()):
                blocks += describe(f"{name}.{method}", getattr(thing, method), "####")
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
