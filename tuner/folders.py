"""Where the top-level folders of the repository are, once they are installed inside `tuner`."""

import importlib
from pathlib import Path

TEMPLATES, SEARCH_SPACES, RESULTS = (
    Path(importlib.import_module(f"tuner.{name}").__path__[0])
    for name in ("templates", "search_spaces", "results")
)
