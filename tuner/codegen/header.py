"""Writes a C header: the code that all headers share, and then that of each section."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from mako.lookup import TemplateLookup

from tuner import folders
from tuner.codegen.sections import Section
from tuner.errors import RequestError
from tuner.space.plan import digest
from tuner.space.source import read_source

_FOLDER = folders.TEMPLATES / "host"
# The parts of the C code that all headers share, in their order.
_PARTS = (
    "constants.h.mako",
    "arithmetic.h",
    "threads.h",
    "memory.h",
    "direct.h",
    "svm.h",
    "state.h",
    "launch.h",
    "images.h",
    "calls.h",
    "devices.h",
    "results.h",
    "compare.h",
    "lookup.h",
)


def header_text(prefix: str, sections: Sequence[Section]) -> str:
    if prefix == "cltune":
        raise RequestError("A header's own names start with cltune. Give another with --name.")
    shared = {name: _rendered(name) for name in _PARTS}
    version = digest(shared)[:7]
    if not any(section.traced.images or section.traced.samplers for section in sections):
        del shared["images.h"]
    if not any(x.startswith("svm") for section in sections for x in section.strategies):
        del shared["svm.h"]
    own = "".join(_rendered("section.mako", section=section) for section in sections)
    return _rendered(
        "header.h.mako",
        prefix=prefix,
        sections=sections,
        parts={name.partition(".")[0].upper(): text for name, text in shared.items()},
        own=own,
        version=version,
        guard=f"{prefix.upper()}_CLTUNE_HEADER",
        # The same header may be included twice. Another with the same names must not be skipped.
        contents=digest(own)[:7],
    )


def _rendered(name: str, **values: Any) -> str:
    if name.endswith(".mako"):
        return str(_templates().get_template(name).render(**values))
    return read_source(_FOLDER / name)


@cache
def _templates() -> TemplateLookup:
    return TemplateLookup([str(_FOLDER)], strict_undefined=True)
