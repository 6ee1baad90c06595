"""Opens the database for reading or writing, and refuses files that are not cltune's."""

import os
import shutil
import sqlite3
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from tuner.errors import CltuneError, RequestError
from tuner.store import migrations
from tuner.store.location import PathLike, database_path
from tuner.store.migrations import APPLICATION_ID, FORMAT
from tuner.system.files import file_exists

if TYPE_CHECKING:
    from sqlite_utils import Database

_BUSY_SECONDS = 30
_MAGIC, _HEADER_BYTES = b"SQLite format 3\0", 100
_LOGS = ("-wal", "-journal")
_WAL_HEADER_BYTES = 32
_CANNOT_RECOVER = (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN)
_NO_RIGHTS = "Check that you may write it and its folder, or choose another path."
_DAMAGED = (
    "The file is damaged or cut short, as by a copy that did not end. Restore it from a copy, "
    "salvage it with the sqlite3 shell's .recover, or choose another path."
)
_REMEDIES = {
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    # SQLite gives this code for a missing table or column.
    sqlite3.SQLITE_ERROR: "Its tables were changed. Restore it, or choose another path.",
    sqlite3.SQLITE_BUSY: "Another program holds its lock, perhaps a suspended one. Let that end.",
    sqlite3.SQLITE_READONLY: _NO_RIGHTS,
    sqlite3.SQLITE_CANTOPEN: _NO_RIGHTS,
    sqlite3.SQLITE_FULL: "Trials stored so far are kept. Check the free space on its disk.",
}


def require_database(given: PathLike) -> None:
    """For a command that only reads. Otherwise a mistyped path would read as "no results"."""
    if given and not file_exists(path := database_path(given)):
        raise RequestError(
            f"The database {path} does not exist. Check the path, or leave --db out."
        )


def stamp(path: Path) -> tuple[object, ...]:
    """Returns a value that changes whenever the database does."""
    marks = []
    for name in (path, f"{path}-wal"):
        with suppress(OSError):
            status = os.stat(name)  # noqa: PTH116
            marks.append((status.st_ino, status.st_size, status.st_mtime_ns))
    return tuple(marks)


@contextmanager
def writing(path: Path) -> Iterator["Database"]:
    """Opens the database, and first creates or migrates it if it needs that."""
    # Importing sqlite-utils takes a third of a first lookup, which only reads.
    from sqlite_utils import Database

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RequestError(
            f"Cannot create {path}: {error.strerror}. Choose another path."
        ) from None
    with _explained(path), closing(_connect(path)) as connection:
        _checked_format(connection, path)
        with transaction(connection):
            migrations.migrate(connection)
        _enable_wal(connection)
        yield Database(connection, execute_plugins=False)


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection | None]:
    """Opens the database without changing or creating anything. Yields None if it is empty."""
    if not file_exists(path):
        yield None
        return
    file_stamp = stamp(path)
    with _explained(path), closing(_connect_to_read(path)) as connection:
        if _checked_format(connection, path) == 0:
            yield None
        elif migrations.is_outdated(connection):
            yield _migrated_copy(path, file_stamp, threading.get_ident())
        else:
            yield connection


@lru_cache(4)
def _migrated_copy(path: Path, file_stamp: object, thread: int) -> sqlite3.Connection:
    """Cached, because a read-only file stays outdated.

    `file_stamp` and `thread` are only keys: a changed file or another thread gets a new copy.
    """
    with closing(_connect_to_read(path)) as connection:
        copy = _copy_in_memory(connection)
    with transaction(copy):
        migrations.migrate(copy)
    return copy


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    """Takes the write lock at once. After a first read, SQLite would not wait for that lock."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


# Errors


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    """Turns SQLite's errors into messages that name the way out."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
            raise _not_ours(path) from None
        remedy = _REMEDIES.get(error.sqlite_errorcode & 0xFF, _REMEDIES[sqlite3.SQLITE_FULL])
        raise CltuneError(f"Cannot use the database {path}: {error}. {remedy}") from None


def _not_ours(path: Path) -> CltuneError:
    with path.open("rb") as file:
        start = file.read(_HEADER_BYTES)
    if 1 < len(start) < _HEADER_BYTES and _MAGIC.startswith(start[: len(_MAGIC)]):
        return CltuneError(f"Cannot use the database {path}. {_DAMAGED}")
    return RequestError(f"{path} is not a cltune database. It is untouched: choose another path.")


def _checked_format(connection: sqlite3.Connection, path: Path) -> int:
    """Returns the format, or 0 for an empty file. Raises if this cltune cannot use the file."""
    owner, version, tables = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    is_empty = not (owner or version or tables)
    # SQLite treats any file of a few bytes as an empty database.
    is_too_short = 0 < path.stat().st_size < _HEADER_BYTES
    if is_too_short or not (owner == APPLICATION_ID or is_empty):
        raise _not_ours(path)
    if version > FORMAT:
        raise RequestError(
            f"{path} comes from a newer cltune (format {version}; this one reads up to {FORMAT}). "
            "It is untouched: upgrade cltune, or choose another path."
        )
    return int(version)


# Connections


def _connect(path: Path, mode: str = "mode=rwc") -> sqlite3.Connection:
    if path.is_dir():
        raise RequestError(f"{path} is a folder. Name a file, such as {path / 'cltune.db'}.")
    # `Path.as_uri` would make the server of a Windows share a host, which SQLite refuses.
    uri = f"file:{quote(os.fsencode(path.absolute()), safe='')}?{mode}"
    return sqlite3.connect(uri, timeout=_BUSY_SECONDS, isolation_level=None, uri=True)


def _copy_in_memory(connection: sqlite3.Connection) -> sqlite3.Connection:
    copy = sqlite3.connect(":memory:", isolation_level=None)
    connection.backup(copy)
    return copy


def _connect_to_read(path: Path) -> sqlite3.Connection:
    real = path.resolve() if path.is_symlink() else path
    # A log shows that a search is writing, or that one was killed.
    while any(Path(f"{real}{log}").exists() for log in _LOGS):
        if not _stalls_a_reader(real) and (connection := _if_readable(path, "mode=ro")):
            return connection
        if connection := _recovered(real):
            return connection
    # A search may start at any time, so use a connection that takes locks. It must be writable,
    # or SQLite would leave the log's files behind.
    if os.access(real, os.W_OK) and (connection := _if_readable(path, "mode=rw")):
        return connection
    # The file or its folder cannot be written, so no search can change it and no lock is needed.
    return _connect(path, "immutable=1")


def _stalls_a_reader(path: Path) -> bool:
    """SQLite retries for 10 s and fails, if the log has only a header and a read-only index."""
    with suppress(FileNotFoundError):
        has_only_header = Path(f"{path}-wal").stat().st_size == _WAL_HEADER_BYTES
        return has_only_header and not os.access(f"{path}-shm", os.W_OK)
    return False


def _if_readable(path: Path, mode: str) -> sqlite3.Connection | None:
    """None if SQLite would first have to write something that it may not."""
    connection = _connect(path, mode)
    try:
        connection.executescript("PRAGMA query_only = 1; PRAGMA user_version")
    except sqlite3.Error as error:
        connection.close()
        if error.sqlite_errorcode & 0xFF not in _CANNOT_RECOVER:
            raise
        return None
    return connection


def _recovered(path: Path) -> sqlite3.Connection | None:
    """Lets SQLite repair a copy of what a killed writer left. None if a writer came meanwhile."""
    before = stamp(path)
    try:
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "copy")
            for suffix in ("", *_LOGS):
                with suppress(FileNotFoundError):
                    shutil.copyfile(f"{path}{suffix}", f"{copy}{suffix}")
            if stamp(path) != before:
                return None
            with closing(_connect(copy)) as repaired:
                return _copy_in_memory(repaired)
    except OSError as error:
        raise CltuneError(
            f"Cannot read the database {path} after an interrupted write: {error}. "
            "A search by a user who may write it and its folder repairs it."
        ) from None


def _enable_wal(connection: sqlite3.Connection) -> None:
    """With a write-ahead log, readers do not block a search, and a commit needs no disk flush."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            # This pragma does not wait for a lock as other statements do.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    connection.execute("PRAGMA synchronous = NORMAL")
