"""Where the database is. This module imports little, because the command `run` needs it."""

import os
from functools import lru_cache
from pathlib import Path

import platformdirs

PathLike = str | os.PathLike[str] | None


def database_path(given: PathLike) -> Path:
    chosen = os.fspath(given) if given else os.environ.get("CLTUNE_DB")
    return _resolved(chosen, os.environ.get("XDG_DATA_HOME"))


@lru_cache
def _resolved(chosen: str | None, data_home: str | None) -> Path:
    """Cached, because finding the data folder takes as long as a whole repeated lookup."""
    if chosen:
        return Path(chosen).expanduser()
    return platformdirs.user_data_path("cltune", appauthor=False) / "cltune.db"
