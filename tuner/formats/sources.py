"""Opens a file of results in any format that cltune knows, gzipped or not."""

import gzip
import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, TextIO, cast

from tuner.errors import CltuneError, RequestError
from tuner.formats import csv_table
from tuner.formats.json_formats import read_json
from tuner.formats.json_stream import JsonStream
from tuner.probing.figures import buffers, roofline, tables
from tuner.store import results_file, writer
from tuner.store.database import reading
from tuner.store.reader import read_probes, read_rules, read_searches, with_samples
from tuner.store.records import StoredProbe, StoredRule, StoredSearch, checked_search, checked_trial
from tuner.store.results_file import naming_the_file
from tuner.store.writer import Database

MAX_BYTES = 2 * 2**30
# After unpacking this many bytes, the full size can be estimated.
_FAIR_SAMPLE = 2**28
_OURS = re.compile(rb'"format"\s*:\s*"%s"' % results_file.FORMAT.encode())
_JSON = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:\{|\[\s*[\[\]{])")


@dataclass
class Source:
    path: Path
    format: str = ""
    # For a database, the keys are the searches' ids there.
    searches: dict[int, StoredSearch] = field(default_factory=dict)
    probes: list[StoredProbe] = field(default_factory=list)
    rules: list[StoredRule] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    db: Database | None = None
    # True if cltune wrote the file. Its names then identify templates and devices.
    native: bool = False


@contextmanager
def open_source(path: Path, remedy: str = "Fix it, or give another file.") -> Iterator[Source]:
    """Checks the whole file first, so that a caller never meets damage halfway through."""
    blaming, source = partial(naming_the_file, str(path), remedy), Source(path)
    with ExitStack() as held:
        with blaming():
            if path.exists() and not path.is_file():
                raise ValueError("it is a folder or a pipe, and no file")
            with path.open("rb") as file:
                packed = file.read(2) == b"\x1f\x8b"
            binary = cast(
                Callable[[], IO[bytes]], partial(gzip.open if packed else open, path, "rb")
            )
            with binary() as stream:
                start, nbytes = stream.read(4096), _length(stream)
            if start.startswith(b"SQLite format 3\0"):
                _read_database(source, _unpacked(binary, held) if packed else path, held)
            elif _OURS.search(start):
                with _text(binary) as text:
                    _read_results(source, results_file.parse(text, nbytes, blaming))
            elif _JSON.match(start):
                with _text(binary) as text:
                    source.format, searches = read_json(JsonStream(text), source.notes)
                source.searches = dict(enumerate(searches))
            else:
                source.format = csv_table.NAME
                searches = csv_table.read(partial(_text, binary), source.notes)
                source.searches = dict(enumerate(searches))
            for probe in source.probes:
                _check_probe(probe.figures)
        yield source


def _check_probe(figures: Mapping[str, Any]) -> None:
    """Raises if the figures are damaged, by making every table from them."""
    tables(figures)
    buffers(figures)
    for dtype in ("float32", "float64"):
        roofline(figures, dtype, 1, 1)


def _length(stream: IO[bytes]) -> int:
    """Returns the unpacked length. A gzip file's own length field cannot be trusted."""
    nbytes = expected = stored = os.fstat(stream.fileno()).st_size
    if isinstance(stream, gzip.GzipFile):
        nbytes = stream.tell()
        while expected <= MAX_BYTES and (more := stream.read(2**18)):
            nbytes += len(more)
            if nbytes > _FAIR_SAMPLE:
                expected = nbytes * stored // os.lseek(stream.fileno(), 0, os.SEEK_CUR)
    if expected > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES / 2**30:g} GiB, unpacked. Split it")
    if not nbytes:
        raise ValueError("it is empty")
    return nbytes


def _text(binary: Callable[[], IO[bytes]]) -> AbstractContextManager[TextIO]:
    return io.TextIOWrapper(binary(), encoding="utf-8-sig")


def _unpacked(binary: Callable[[], IO[bytes]], held: ExitStack) -> Path:
    path = Path(held.enter_context(tempfile.TemporaryDirectory())) / "unpacked.db"
    with binary() as stream, path.open("wb") as copy:
        shutil.copyfileobj(stream, copy)
    return path


def _read_database(source: Source, path: Path, held: ExitStack) -> None:
    source.format, source.native = "cltune database", True
    try:
        db = held.enter_context(reading(path))
    except CltuneError as error:
        cause = str(error).replace(str(path), str(source.path))
        raise RequestError(cause) from None
    if db is None:
        raise ValueError("it is an empty database")
    source.db = Database(db, execute_plugins=False)
    source.searches, source.probes = read_searches(db, -1, {}), read_probes(db)
    source.rules = read_rules(db)
    for search in source.searches.values():
        checked_search(search)
    # Read the table now, so that damage is found before the merge starts.
    db.execute("SELECT search_id, started, fresh, timeout_s, check_key FROM runs").fetchall()
    for table in writer.COLUMNS:
        for row in source.db.query(writer.select_all(source.db, table)):
            checked_trial(with_samples(json.loads(row["config"]), row))


def _read_results(source: Source, results: results_file.DeviceResults) -> None:
    source.format, source.native = "cltune results", True
    source.searches, source.probes = dict(enumerate(results.searches)), results.probes
    source.rules = list(results.rules)
    for search in results.searches:
        for _ in chain(search.read_trials(None), search.run_offs()):
            pass
