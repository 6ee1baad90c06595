"""Opens the database, refuses files that are not ours, and migrates older ones."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from importlib import resources
from pathlib import Path
from urllib.parse import quote

import platformdirs
from sqlite_utils import Database as Database

from tuner.errors import CltuneError, RequestError
from tuner.store import devices

PathLike = str | os.PathLike[str] | None

APPLICATION_ID = int.from_bytes(b"CLTN")
# schema_N.sql takes a database from version N - 1 to N.
VERSION = 1
_BUSY_SECONDS = 30


def database_path(given: PathLike) -> Path:
    chosen = os.fspath(given) if given else os.environ.get("CLTUNE_DB")
    return _resolved(chosen, os.environ.get("XDG_DATA_HOME"))


@lru_cache
def _resolved(chosen: str | None, data_home: str | None) -> Path:
    """Remembered, since finding the data folder takes as long as a whole repeated lookup."""
    if chosen:
        return Path(chosen).expanduser()
    return platformdirs.user_data_path("cltune", appauthor=False) / "cltune.db"


def stamp(path: Path) -> tuple[object, ...]:
    """Changes whenever the database does."""
    marks = []
    for name in (path, f"{path}-wal"):
        with suppress(OSError):
            status = os.stat(name)  # noqa: PTH116
            marks.append((status.st_ino, status.st_size, status.st_mtime_ns))
    return tuple(marks)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
            raise _foreign(path) from None
        raise CltuneError(
            f"Cannot use the database {path}: {error}. Trials stored so far are kept. "
            "Check the free space and the permissions, or choose another path."
        ) from None


def _foreign(path: Path) -> RequestError:
    return RequestError(f"{path} is not a cltune database. It is untouched: choose another path.")


def _version(connection: sqlite3.Connection, path: Path) -> int:
    """Zero for an empty file."""
    owner, version, tables = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    # SQLite takes a file of one byte for an empty one.
    if (owner != APPLICATION_ID and (owner or version or tables)) or path.stat().st_size == 1:
        raise _foreign(path)
    if version > VERSION:
        raise RequestError(
            f"{path} comes from a newer cltune (format {version}; this one reads up to {VERSION}). "
            "It is untouched: upgrade cltune, or choose another path."
        )
    return int(version)


def _connect(path: Path, mode: str = "mode=rwc") -> sqlite3.Connection:
    if path.is_dir():
        raise RequestError(f"{path} is a folder. Name a file, such as {path / 'cltune.db'}.")
    # `as_uri` would turn the server of a Windows share into a host, which SQLite refuses.
    uri = f"file:{quote(os.fsencode(path.absolute()), safe='')}?{mode}"
    return sqlite3.connect(uri, timeout=_BUSY_SECONDS, isolation_level=None, uri=True)


@contextmanager
def writing(path: Path) -> Iterator[Database]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RequestError(
            f"Cannot create {path}: {error.strerror}. Choose another path."
        ) from None
    with _explained(path), closing(_connect(path)) as connection:
        if _version(connection, path) < VERSION:
            _migrate(connection, path)
        _share(connection)
        db = Database(connection, execute_plugins=False)
        with transaction(connection):
            devices.update_ids(db)
        yield db


@contextmanager
def reading(path: Path) -> Iterator[Database | None]:
    """Changes and creates nothing. None where nothing is stored yet."""
    if not path.exists():
        yield None
        return
    # With no log beside it the file is complete, and a plain reader would create one.
    real = path.resolve() if path.is_symlink() else path
    in_use = any(Path(f"{real}-{log}").exists() for log in ("wal", "journal"))
    mode = "mode=ro" if in_use else "immutable=1"
    with _explained(path), closing(_connect(path, mode)) as connection:
        yield Database(connection, execute_plugins=False) if _version(connection, path) else None


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    """Takes the write lock first: SQLite does not wait for it once a transaction has read."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


def _migrate(connection: sqlite3.Connection, path: Path) -> None:
    with transaction(connection):
        # Asked again under the lock, since another search may have got here first.
        for version in range(_version(connection, path) + 1, VERSION + 1):
            script = resources.files("tuner.store").joinpath(f"schema_{version}.sql").read_text()
            for statement in script.split(";\n"):
                connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {VERSION}")


def _share(connection: sqlite3.Connection) -> None:
    """With a write-ahead log no reader holds up a search, and a commit needs no disk flush."""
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
