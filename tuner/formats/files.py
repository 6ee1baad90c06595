"""Opens a file of results in any format that cltune knows, also gzipped or in an archive.

For a well-known format that cltune does not read, it says what to do instead.
"""

import gzip
import os
import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import IO, TextIO, cast

from tuner.errors import CltuneError, RequestError
from tuner.formats import csv_table
from tuner.formats.json_formats import read_json
from tuner.formats.table import NoResultsError
from tuner.probing.figures import buffers, roofline, tables
from tuner.store import results_file, writer
from tuner.store.database import reading
from tuner.store.reader import read_probes, read_rules, read_searches, with_samples
from tuner.store.records import StoredProbe, StoredRule, StoredSearch, checked_search, checked_trial
from tuner.store.results_file import naming_the_file, require_at_most
from tuner.store.writer import Database
from tuner.system.files import decoded
from tuner.text import abridged, printable

_MAX_BYTES = 2 * 2**30
_MAX_MEMBERS = 5000
# Real results shrink to between a third and a thirtieth. A small file may shrink further.
_MOST_RATIO, _SMALL_BYTES = 200, 2**24
_CHUNK = 2**18
# After unpacking this many bytes, the full size can be estimated.
_FAIR_SAMPLE = 2**28
# So much of a file's start tells its format.
_START = 4096

_OURS = re.compile(rf'"format"\s*:\s*"{results_file.FORMAT}"')
_JSON = re.compile(r"\s*(?:\{|\[\s*[\[\]{])")
_ZIP = re.compile(rb"PK(?:\x03\x04|\x05\x06)")
_TAR = re.compile(rb".{257}ustar(?:\0|  \0)", re.S)
_TO_CSV = "Save its table as CSV"
_UNPACK = "Unpack it, and import its files"
_OFFICE = f"it is a spreadsheet or another office document. {_TO_CSV}"
_OFFICE_MEMBERS = {"[Content_Types].xml", "mimetype"}
# The formats that cltune does not read: by their first bytes, their first words, or their suffix.
_OTHER_BINARIES = {
    rb"\xd0\xcf\x11\xe0": _OFFICE,
    rb"PAR1\x15": f"it is a Parquet file. {_TO_CSV}",
    rb"ARROW1\0": f"it is an Arrow or Feather file. {_TO_CSV}",
    rb"\x89HDF": f"it is an HDF5 file. {_TO_CSV}",
    rb"MATLAB \d\.\d MAT": f"it is a MATLAB file. {_TO_CSV}",
    rb"\x93NUMPY": f"it is a NumPy array. {_TO_CSV}",
    rb"\x80[\x02-\x05]": f"it is a pickle, which could run code. {_TO_CSV}",
    rb"%PDF-": f"it is a PDF document. {_TO_CSV}",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "it is an image. Give the tuner's own file of results",
    rb"7z\xbc\xaf": f"it is a 7z archive. {_UNPACK}",
    rb"Rar!\x1a": f"it is a RAR archive. {_UNPACK}",
    rb"\xfd7zXZ": f"it is packed with xz. {_UNPACK}",
    rb"BZh\d1AY": f"it is packed with bzip2. {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": f"it is packed with zstd. {_UNPACK}",
    rb"\x1f\x8b": f"it is gzipped twice. {_UNPACK}",
    rb"(?:[^\0-\7]*[\0-\7]){4}|\0": (
        "it is an unknown binary format, or UTF-16 text. Save it as UTF-8, in JSON or CSV"
    ),
}
_OTHER_TEXTS = {
    r"\s*<(?i:!doctype html|html)": "it is a web page. Download the raw file instead",
    r"\s*<(?:\?xml|!--|[A-Za-z][^,;\n>]*>\s*<)": (
        "it is XML, which cltune does not read. Let KTT write its OutputFormat JSON instead"
    ),
    r"version https://git-lfs": "it is a pointer of Git LFS. Fetch the file with git lfs pull",
}
_OTHER_SUFFIXES = {
    **dict.fromkeys((".toml", ".py"), "it holds no results. Give a space to cltune search --space"),
    **dict.fromkeys((".yaml", ".yml"), "it is YAML, which cltune does not read. Save it as JSON"),
    ".cl": "it is a kernel, with no results. Give it to cltune init",
    ".md": "it is Markdown, which cltune does not read. Save its table as CSV",
}


@dataclass
class OpenedFile:
    """What one file of results holds."""

    path: Path
    format: str
    searches: list[StoredSearch]
    probes: list[StoredProbe] = field(default_factory=list)
    rules: list[StoredRule] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    db: Database | None = None
    # True if cltune wrote the file. Its names then identify templates and devices.
    native: bool = False

    @property
    def spaces(self) -> set[str]:
        return {search.space for search in self.searches} | {rule.space for rule in self.rules}


@contextmanager
def open_files(path: Path, remedy: str) -> Iterator[list[OpenedFile]]:
    """Yields the file, or each file of results in an archive. `remedy` ends an error's message.

    It checks the whole file first, so that a caller never meets damage halfway through.
    """
    with ExitStack() as held:
        with naming_the_file(str(path), remedy):
            if path.exists() and not path.is_file():
                raise ValueError("it is a folder or a pipe, and no file")
            content = _Content(path, _Unpacker(path))
            if content.is_archive:
                found = _read_archive(content, remedy, held)
            else:
                found = [_read(content, path, remedy, held)]
        yield found


@contextmanager
def open_searches(path: Path) -> Iterator[list[StoredSearch]]:
    """Yields the searches of a file, or of all files in an archive."""
    with open_files(path, "Fix it, or give another file.") as files:
        yield [search for file in files for search in file.searches]


# Unpacking


class _Unpacker:
    """Counts the bytes that come out of one file, through all layers of packing."""

    def __init__(self, path: Path) -> None:
        self._packed, self._count = path.stat().st_size, 0

    def chunks(self, stream: IO[bytes]) -> Iterator[bytes]:
        while chunk := stream.read(_CHUNK):
            self._count += len(chunk)
            _check_size(self._count)
            if self._count > max(_SMALL_BYTES, _MOST_RATIO * self._packed):
                raise ValueError(
                    f"it unpacks to over the limit of {_MOST_RATIO} times its size. "
                    "If it does hold results, unpack it yourself"
                )
            yield chunk


def _check_size(nbytes: int) -> None:
    if nbytes > _MAX_BYTES:
        raise ValueError(f"it is over the limit of {_MAX_BYTES / 2**30:g} GiB, unpacked. Split it")


class _Content:
    """A file's bytes, which are unpacked if it is gzipped."""

    def __init__(self, path: Path, unpacker: _Unpacker) -> None:
        self.path, self.nbytes = path, path.stat().st_size
        with path.open("rb") as file:
            self._is_gzipped = file.read(2) == b"\x1f\x8b"
        with self.binary() as stream:
            self.start = stream.read(_START)
            # A gzip file's own length field cannot be trusted.
            if self._is_gzipped:
                self.nbytes = self._unpacked_length(stream, unpacker)
        _check_size(self.nbytes)
        self.is_archive = bool(_ZIP.match(self.start) or _TAR.match(self.start))

    def _unpacked_length(self, stream: IO[bytes], unpacker: _Unpacker) -> int:
        packed, nbytes = self.nbytes, stream.tell()
        for chunk in unpacker.chunks(stream):
            nbytes += len(chunk)
            if nbytes > _FAIR_SAMPLE:
                share_read = os.lseek(stream.fileno(), 0, os.SEEK_CUR) / packed
                _check_size(int(nbytes / share_read))
        return nbytes

    def binary(self) -> IO[bytes]:
        return cast(IO[bytes], gzip.open(self.path)) if self._is_gzipped else self.path.open("rb")

    def text(self, errors: str = "strict") -> TextIO:
        return decoded(self.binary(), errors)

    def plain_file(self, held: ExitStack) -> Path:
        if not self._is_gzipped:
            return self.path
        path = _folder(held) / "unpacked.db"
        with self.binary() as stream, path.open("wb") as copy:
            shutil.copyfileobj(stream, copy)
        return path


def _folder(held: ExitStack) -> Path:
    return Path(held.enter_context(tempfile.TemporaryDirectory()))


# One file


def _read(
    content: _Content, label: Path, remedy: str, held: ExitStack, may_be_a_table: bool = True
) -> OpenedFile:
    """`label` is the file's path as the user knows it, which may be a place in an archive."""
    if not content.start:
        raise NoResultsError("it is empty")
    if content.start.startswith(b"SQLite format 3\0"):
        return _read_database(content.plain_file(held), label, held)
    if content.is_archive:
        raise ValueError("it is an archive in an archive. Unpack the outer one")
    with content.text(errors="replace") as text:
        first_words = text.read(_START)
    _refuse_other_formats(content.start, first_words)
    notes: list[str] = []
    if _OURS.search(first_words):
        return _read_results(content, label, remedy)
    if _JSON.match(first_words):
        with content.text() as text:
            format, searches = read_json(text, notes)
        return OpenedFile(label, format, searches, notes=notes)
    if advice := _OTHER_SUFFIXES.get(label.suffix.lower()):
        raise NoResultsError(advice)
    if not may_be_a_table:
        raise NoResultsError("it is text, and not named .csv or .tsv")
    return OpenedFile(label, csv_table.NAME, csv_table.read(content.text, notes), notes=notes)


def _refuse_other_formats(first_bytes: bytes, first_words: str) -> None:
    found = [advice for text, advice in _OTHER_TEXTS.items() if re.match(text, first_words)]
    found += [advice for mark, advice in _OTHER_BINARIES.items() if re.match(mark, first_bytes)]
    if found:
        raise NoResultsError(found[0])


def _read_database(path: Path, label: Path, held: ExitStack) -> OpenedFile:
    try:
        connection = held.enter_context(reading(path))
    except CltuneError as error:
        raise RequestError(str(error).replace(str(path), str(label))) from None
    if connection is None:
        raise ValueError("it is an empty database")
    db = Database(connection, execute_plugins=False)
    searches = [checked_search(search) for search in read_searches(connection)]
    probes = [_checked_probe(probe) for probe in read_probes(connection)]
    rules = read_rules(connection)
    # Read the other tables now, so that damage is found before the merge starts.
    db.execute("SELECT search_id, started, fresh, timeout_s, check_key FROM runs").fetchall()
    for table, columns in writer.COLUMNS.items():
        for row in db.query(f"SELECT {', '.join(columns)} FROM {table}"):
            checked_trial(with_samples(row))
    return OpenedFile(label, "cltune database", searches, probes, rules, db=db, native=True)


def _read_results(content: _Content, label: Path, remedy: str) -> OpenedFile:
    blaming = partial(naming_the_file, str(label), remedy)
    with content.text() as text:
        results = results_file.parse(text, content.nbytes, blaming)
    searches = list(results.searches)
    # Parse the trials now, so that damage is found before the merge starts.
    for search in searches:
        for _ in chain(search.read_trials(None), search.run_offs()):
            pass
    probes = [_checked_probe(probe) for probe in results.probes]
    return OpenedFile(label, "cltune results", searches, probes, list(results.rules), native=True)


def _checked_probe(probe: StoredProbe) -> StoredProbe:
    """Raises if the figures are damaged, by making every table from them."""
    tables(probe.figures)
    buffers(probe.figures)
    for dtype in ("float32", "float64"):
        roofline(probe.figures, dtype, 1, 1)
    return probe


# Archives


def _read_archive(archive: _Content, remedy: str, held: ExitStack) -> list[OpenedFile]:
    """People pack logs and screenshots with their results. Those are skipped, and damage is not."""
    found, skipped = [], []
    unpacker = _Unpacker(archive.path)
    for copy, name in _extract(archive, _folder(held), unpacker).items():
        label = archive.path / str(name).lstrip("/")
        # A line of a log can look like a header, so only a name makes a member a table.
        is_table = str(name).lower().removesuffix(".gz").endswith((".csv", ".tsv"))
        with naming_the_file(str(label), remedy):
            try:
                found.append(_read(_Content(copy, unpacker), label, remedy, held, is_table))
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


def _extract(archive: _Content, folder: Path, unpacker: _Unpacker) -> dict[Path, PurePosixPath]:
    """Returns each copy in `folder`, with its name in the archive.

    The copies are numbered, so that a name in the archive cannot lead out of the folder.
    """
    members = _zip_members if _ZIP.match(archive.start) else _tar_members
    copies: dict[Path, PurePosixPath] = {}
    try:
        with archive.binary() as packed:
            for given, stream in members(packed):
                name = PurePosixPath(printable(given.replace("\\", "/")))
                # macOS adds a file of attributes for each real one.
                if "__MACOSX" in name.parts or name.name.startswith("."):
                    continue
                copy = folder / str(len(copies))
                with copy.open("wb") as file:
                    file.writelines(unpacker.chunks(stream))
                copies[copy] = name
    except (zipfile.BadZipFile, tarfile.TarError, NotImplementedError):
        raise ValueError("it is an archive that is cut short, or damaged") from None
    return copies


def _zip_members(stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(stream) as archive:
        if _OFFICE_MEMBERS.intersection(archive.namelist()):
            raise ValueError(_OFFICE)
        require_at_most(_MAX_MEMBERS, len(archive.infolist()), "files")
        _check_size(sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            if member.is_dir():
                continue
            if member.flag_bits & 1:
                raise ValueError(f"it is a zip with a password. {_UNPACK}")
            # zipfile unpacks the other methods without a bound on memory, or not at all.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"it is a zip with another method than Deflate. {_UNPACK}")
            with archive.open(member) as content:
                yield member.filename, content


def _tar_members(stream: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        for count, member in enumerate(archive, 1):
            require_at_most(_MAX_MEMBERS, count, "files")
            if member.isfile() and (content := archive.extractfile(member)):
                yield member.name, content
