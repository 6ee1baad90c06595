"""`report`: puts three sections on one HTML page, with its style and script inside it."""

import base64
import hashlib
import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from mako.template import Template
from numpy.typing import DTypeLike

from tuner import folders
from tuner.frontends.catalog import SPACES, SpaceLike, as_spaces
from tuner.hardware.device import Selectors, is_all
from tuner.reporting.compare import compare
from tuner.reporting.page import device_section, memory_section, search_section, terms
from tuner.reporting.page.contents import Contents
from tuner.reporting.scope import Commands, ReportScope
from tuner.space.argument_types import DEVICES, checked, documented_like
from tuner.space.size import SizeLike
from tuner.store.database import require_database
from tuner.store.location import database_path
from tuner.store.outputs import output_path, write_output
from tuner.store.reader import open_reader, stored_objective
from tuner.store.selection import SearchFilter
from tuner.store.starter import all_files
from tuner.text import printable

_FOLDER = folders.TEMPLATES / "report"
_SECTIONS = (search_section, memory_section, device_section)


@documented_like(compare)
@checked(space=SPACES, device=DEVICES)
def report(
    out: str | os.PathLike[str] = "report.html",
    *,
    space: SpaceLike | Sequence[SpaceLike] | None = None,
    device: Selectors = None,
    size: SizeLike = None,
    dtype: DTypeLike | None = None,
    objective: str | None = None,
    template: str | None = None,
    db: str | os.PathLike[str] | None = None,
) -> Path:
    """Writes an HTML page on your searches, on memory and on devices, and returns its path.

    Args:
        out: The file to write.
        space: A space or a list of spaces. The default is every space that has results.

    Example:
        tuner.report("add.html", space="add", device="h100")
    """
    require_database(db)
    path, commands = database_path(db), Commands(db)
    given = [] if space is None or any(map(is_all, as_spaces(space))) else as_spaces(space)
    of_spaces = [ReportScope.of(each, None, SearchFilter()) for each in given]
    target = output_path(out, path, [each.space for each in of_spaces], all_files())
    wanted = SearchFilter(size, dtype, stored_objective(objective, path), template)
    scope = ReportScope.of(None, device, wanted)
    with open_reader(path) as reader:
        text = _render(Contents.of(reader, of_spaces, scope, commands))
    write_output(target, text)
    return target


def _render(contents: Contents) -> str:
    style, script = ((_FOLDER / name).read_text("utf-8") for name in ("page.css", "page.js"))
    template = Template(
        filename=str(_FOLDER / "page.html.mako"),
        default_filters=["str", "h"],
        strict_undefined=True,
        input_encoding="utf-8",
    )
    known: set[str] = set()
    questions = [each.question(contents) for each in _SECTIONS]
    questions = [replace(x, blocks=terms.explained(x.blocks, known)) for x in questions]
    uses: Counter[str] = Counter()

    def unique(anchor: str) -> str:
        uses[anchor] += 1
        return anchor if uses[anchor] == 1 else f"{anchor}-{uses[anchor]}"

    return str(
        template.render(
            questions=questions,
            unique=unique,
            left_out=contents.left_out,
            style=style,
            script=script,
            # The page's policy lets only the script with this hash run.
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            version=metadata.version("cltune"),
            plain=printable,
            as_json=_as_json,
        )
    )


def _as_json(block: object) -> str:
    """Without a "<", no text in the JSON can end its script element."""
    return json.dumps(block, default=vars, separators=(",", ":")).replace("<", "\\u003c")
