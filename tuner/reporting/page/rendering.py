"""Puts the three questions on one page, with its style and script inside it."""

import base64
import hashlib
import json
from importlib import metadata

from tuner import folders
from tuner.reporting.page import devices, memory, searches
from tuner.reporting.page.contents import Contents
from tuner.text import printable

_FOLDER = folders.TEMPLATES / "report"


def render(contents: Contents, warning: str) -> str:
    # Imported here, because `compare` does not need it.
    from mako.template import Template

    style, script = ((_FOLDER / name).read_text("utf-8") for name in ("page.css", "page.js"))
    template = Template(
        filename=str(_FOLDER / "page.html.mako"),
        default_filters=["str", "h"],
        strict_undefined=True,
        input_encoding="utf-8",
    )
    return str(
        template.render(
            questions=[each.question(contents) for each in (searches, memory, devices)],
            warning=warning,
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
    """Without a "<", no text in it can end its element."""
    return json.dumps(block, default=vars, separators=(",", ":")).replace("<", "\\u003c")
