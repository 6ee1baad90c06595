# TODO(callers): use `tuner.formats.files.open_searches`, which yields a list, and delete this file.

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tuner.formats.files import open_searches
from tuner.store.records import StoredSearch


class _Searches(NamedTuple):
    searches: dict[int, StoredSearch]


@contextmanager
def open_source(path: Path) -> Iterator[_Searches]:
    with open_searches(path) as searches:
        yield _Searches(dict(enumerate(searches)))
