"""Opens a file of results in any format that cltune knows, also gzipped or in an archive."""

import gzip
import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, TextIO, cast

from tuner.errors import CltuneError, RequestError
from tuner.formats import archives, csv_table
from tuner.formats.json_formats import read_json
from tuner.formats.json_stream import JsonStream
from tuner.formats.table import NoResultsError
from tuner.probing.figures import buffers, roofline, tables
from tuner.store import results_file, writer
from tuner.store.database import reading
from tuner.store.reader import read_probes, read_rules, read_searches, with_samples
from tuner.store.records import StoredProbe, StoredRule, StoredSearch, checked_search, checked_trial
from tuner.store.results_file import naming_the_file
from tuner.store.writer import Database
from tuner.text import abridged

# After unpacking this many bytes, the full size can be estimated.
_FAIR_SAMPLE = 2**28
# These have no mark at their start.
_OTHER_TEXTS = {
    **dict.fromkeys((".toml", ".py"), "it holds no results. Give a space to cltune search --space"),
    **dict.fromkeys((".yaml", ".yml"), "it is YAML, which cltune does not read. Save it as JSON"),
    ".cl": "it is a kernel, with no results. Give it to cltune init",
    ".md": "it is Markdown, which cltune does not read. Save its table as CSV",
}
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
def open_sources(
    path: Path, remedy: str = "Fix it, or give another file."
) -> Iterator[list[Source]]:
    """Yields one source, or one for each file of results in an archive.

    It checks the whole file first, so that a caller never meets damage halfway through.
    """
    with ExitStack() as held:
        with naming_the_file(str(path), remedy):
            if path.exists() and not path.is_file():
                raise ValueError("it is a folder or a pipe, and no file")
            content = _Content(path, archives.Unpacked(path))
            if archives.is_archive(content.start):
                found = _read_archive(content, remedy, held)
            else:
                found = [_read(content, path, remedy, held)]
        yield found


@contextmanager
def open_source(path: Path) -> Iterator[Source]:
    """Yields the searches of all files in an archive as one source."""
    with open_sources(path) as found:
        searches = (search for source in found for search in source.searches.values())
        yield Source(path, searches=dict(enumerate(searches)))


class _Content:
    """A file's bytes, which are unpacked if it is gzipped."""

    def __init__(self, path: Path, unpacked: archives.Unpacked) -> None:
        self.path, self.nbytes = path, path.stat().st_size
        with path.open("rb") as file:
            self.is_gzipped = file.read(2) == b"\x1f\x8b"
        with self.binary() as stream:
            self.start = stream.read(4096)
            # A gzip file's own length field cannot be trusted.
            if self.is_gzipped:
                self.nbytes = self._unpacked_length(stream, unpacked)
        archives.check_size(self.nbytes)

    def _unpacked_length(self, stream: IO[bytes], unpacked: archives.Unpacked) -> int:
        stored, nbytes = self.nbytes, stream.tell()
        for chunk in unpacked.chunks(stream):
            nbytes += len(chunk)
            if nbytes > _FAIR_SAMPLE:
                archives.check_size(nbytes * stored // os.lseek(stream.fileno(), 0, os.SEEK_CUR))
        return nbytes

    def binary(self) -> IO[bytes]:
        return cast(IO[bytes], gzip.open(self.path)) if self.is_gzipped else self.path.open("rb")

    def text(self) -> TextIO:
        return io.TextIOWrapper(self.binary(), encoding="utf-8-sig")

    def plain_file(self, held: ExitStack) -> Path:
        if not self.is_gzipped:
            return self.path
        path = _folder(held) / "unpacked.db"
        with self.binary() as stream, path.open("wb") as copy:
            shutil.copyfileobj(stream, copy)
        return path


def _folder(held: ExitStack) -> Path:
    return Path(held.enter_context(tempfile.TemporaryDirectory()))


def _read(
    content: _Content, label: Path, remedy: str, held: ExitStack, may_be_a_table: bool = True
) -> Source:
    source, start = Source(label), content.start
    if not start:
        raise NoResultsError("it is empty")
    if start.startswith(b"SQLite format 3\0"):
        _read_database(source, content.plain_file(held), held)
    elif archives.is_archive(start):
        raise ValueError("it is an archive in an archive. Unpack the outer one")
    elif other := archives.other_format(start):
        raise NoResultsError(other)
    elif _OURS.search(start):
        blaming = partial(naming_the_file, str(label), remedy)
        with content.text() as text:
            _read_results(source, results_file.parse(text, content.nbytes, blaming))
    elif _JSON.match(start):
        with content.text() as text:
            source.format, searches = read_json(JsonStream(text), source.notes)
        source.searches = dict(enumerate(searches))
    elif label.suffix.lower() in _OTHER_TEXTS:
        raise NoResultsError(_OTHER_TEXTS[label.suffix.lower()])
    elif may_be_a_table:
        source.format = csv_table.NAME
        source.searches = dict(enumerate(csv_table.read(content.text, source.notes)))
    else:
        raise NoResultsError("it is text, and not named .csv or .tsv")
    for probe in source.probes:
        _check_probe(probe.figures)
    return source


def _read_archive(archive: _Content, remedy: str, held: ExitStack) -> list[Source]:
    """People pack logs and screenshots with their results. Those are skipped, and damage is not."""
    found, skipped = [], []
    unpacked = archives.Unpacked(archive.path)
    with archive.binary() as stream:
        members = archives.extract(stream, archive.start, _folder(held), unpacked)
    for copy, name in members.items():
        label = archive.path / str(name).lstrip("/")
        # A line of a log can look like a header, so only a name makes a member a table.
        is_table = str(name).lower().removesuffix(".gz").endswith((".csv", ".tsv"))
        with naming_the_file(str(label), remedy):
            try:
                found.append(_read(_Content(copy, unpacked), label, remedy, held, is_table))
            except NoResultsError as error:
                if is_table:
                    raise
                skipped.append((str(name), str(error)))
    if not skipped and not found:
        raise ValueError("it is an empty archive")
    if not found:
        first, cause = skipped[0]
        raise ValueError(f"none of its files holds results. The first is {first}, and {cause}")
    if skipped:
        names = abridged([name for name, _ in skipped])
        found[-1].notes.append(f"Skipped in {archive.path.name}, as no results: {names}.")
    return found


def _check_probe(figures: Mapping[str, Any]) -> None:
    """Raises if the figures are damaged, by making every table from them."""
    tables(figures)
    buffers(figures)
    for dtype in ("float32", "float64"):
        roofline(figures, dtype, 1, 1)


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
