"""Opens the database, refuses files that are not cltune's, and migrates older ones.

Release 0.1 made a device's id from its driver's own spelling. Such a device is read under its
current id, and a writer moves its results to that id. The old row stays, so that the old id still
selects the device.
"""

import os
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

import platformdirs

from tuner.errors import CltuneError, RequestError
from tuner.store.records import DEVICE_COLUMNS, StoredDevice

if TYPE_CHECKING:
    from sqlite_utils import Database

PathLike = str | os.PathLike[str] | None

APPLICATION_ID = int.from_bytes(b"CLTN")
# schema_N.sql takes a database from version N - 1 to N.
VERSION = 2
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


def database_path(given: PathLike) -> Path:
    chosen = os.fspath(given) if given else os.environ.get("CLTUNE_DB")
    return _resolved(chosen, os.environ.get("XDG_DATA_HOME"))


@lru_cache
def _resolved(chosen: str | None, data_home: str | None) -> Path:
    """Cached, because finding the data folder takes as long as a whole repeated lookup."""
    if chosen:
        return Path(chosen).expanduser()
    return platformdirs.user_data_path("cltune", appauthor=False) / "cltune.db"


def missing_note(given: PathLike) -> str:
    """Empty unless the user has named a database that does not exist."""
    # `Path.exists` raises for a folder that may not be read.
    if not given or os.path.exists(path := database_path(given)):  # noqa: PTH110
        return ""
    return f"The database {path} does not exist, so none of your own results are used."


def stamp(path: Path) -> tuple[object, ...]:
    """Returns a value that changes whenever the database does."""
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
        remedy = _REMEDIES.get(error.sqlite_errorcode & 0xFF, _REMEDIES[sqlite3.SQLITE_FULL])
        raise CltuneError(f"Cannot use the database {path}: {error}. {remedy}") from None


def _foreign(path: Path) -> CltuneError:
    with path.open("rb") as file:
        start = file.read(_HEADER_BYTES)
    if 1 < len(start) < _HEADER_BYTES and _MAGIC.startswith(start[: len(_MAGIC)]):
        return CltuneError(f"Cannot use the database {path}. {_DAMAGED}")
    return RequestError(f"{path} is not a cltune database. It is untouched: choose another path.")


def _version(connection: sqlite3.Connection, path: Path) -> int:
    """Returns the format version, or 0 for an empty file. Raises if the file is not cltune's."""
    owner, version, tables = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    # Check the length too, because SQLite treats a file of a few bytes as an empty database.
    if (
        owner != APPLICATION_ID and (owner or version or tables)
    ) or 0 < path.stat().st_size < _HEADER_BYTES:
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
    # `Path.as_uri` would make the server of a Windows share a host, which SQLite refuses.
    uri = f"file:{quote(os.fsencode(path.absolute()), safe='')}?{mode}"
    return sqlite3.connect(uri, timeout=_BUSY_SECONDS, isolation_level=None, uri=True)


@contextmanager
def writing(path: Path) -> Iterator["Database"]:
    # Importing it takes a third of a first lookup, which only reads.
    from sqlite_utils import Database

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RequestError(
            f"Cannot create {path}: {error.strerror}. Choose another path."
        ) from None
    with _explained(path), closing(_connect(path)) as connection:
        db = Database(connection, execute_plugins=False)
        if _version(connection, path) < VERSION:
            _migrate(db, path)
        _enable_wal(connection)
        with transaction(connection):
            _update_device_ids(db)
        yield db


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection | None]:
    """Opens the database without changing or creating anything. Yields None if it is empty."""
    # `Path.exists` raises for a home folder that may not be read.
    if not os.path.exists(path):  # noqa: PTH110
        yield None
        return
    with _explained(path), closing(_reader(path)) as connection:
        yield connection if _version(connection, path) else None


def _reader(path: Path) -> sqlite3.Connection:
    real = path.resolve() if path.is_symlink() else path
    while any(Path(f"{real}{log}").exists() for log in _LOGS):
        connection = None if _stalls_a_reader(real) else _if_readable(path, "mode=ro")
        if connection := connection or _recovered(real):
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
            in_memory = sqlite3.connect(":memory:", isolation_level=None)
            with closing(_connect(copy)) as repaired:
                repaired.backup(in_memory)
            return in_memory
    except OSError as error:
        raise CltuneError(
            f"Cannot read the database {path} after an interrupted write: {error}. "
            "A search by a user who may write it and its folder repairs it."
        ) from None


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    """Takes the write lock at once. After a first read, SQLite would not wait for that lock."""
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


def _migrate(db: "Database", path: Path) -> None:
    connection = db.conn
    with transaction(connection):
        # Read the version again under the lock, because another search may have migrated already.
        for version in range(_version(connection, path) + 1, VERSION + 1):
            db.executescript(Path(__file__).with_name(f"schema_{version}.sql").read_text())
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {VERSION}")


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


def read_devices(db: sqlite3.Connection) -> dict[str, StoredDevice]:
    """Returns the devices by their stored ids, which may be those of release 0.1."""
    stored = db.execute(f"SELECT {', '.join(DEVICE_COLUMNS)}, limits FROM devices")
    found = {row[0]: StoredDevice(*row).current() for row in stored}
    former: dict[str, tuple[StoredDevice, ...]] = {}
    for device in (device for device in found.values() if device.former):
        former[device.id] = former.get(device.id, ()) + device.former
    return {
        key: replace(d, former=former[d.id]) if d.id in former else d for key, d in found.items()
    }


def add_device(db: "Database", device: StoredDevice, update: bool = False) -> None:
    db.table("devices").insert(device.row(), replace=update, ignore=not update)
    for former in device.former:
        db.table("devices").insert(former.row(), ignore=True)


def _update_device_ids(db: "Database") -> None:
    """Moves results to the current ids. A search that exists under both keeps its old id."""
    for stored_id, device in read_devices(db.conn).items():
        if stored_id != device.id:
            add_device(db, device)
            for table in ("searches", "probes", "rules"):
                move = f"UPDATE OR IGNORE {table} SET device_id = ? WHERE device_id = ?"
                db.execute(move, [device.id, stored_id])
