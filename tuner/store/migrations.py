"""Brings what an older release stored up to date. The rest of cltune sees only today's format.

Format 1, of release 0.1, lacks what `schema_2.sql` adds. That release also made a device's id from
its driver's own spelling, so one model could have several ids. Format 2, of release 0.2, lacks
what `schema_3.sql` adds.
"""

import sqlite3
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tuner.hardware.identity import canonical
from tuner.store.records import StoredDevice, read_devices, reported_models

APPLICATION_ID = int.from_bytes(b"CLTN")
# schema_N.sql takes a database from format N - 1 to N. An empty file has format 0.
FORMAT = 3
_TABLES_WITH_A_DEVICE = ("searches", "probes", "rules")
_TABLES_WITH_A_SEARCH = ("runs", "trials", "finalists", "direct_winners")


def is_outdated(db: sqlite3.Connection) -> bool:
    """Whether a reader would miss results without `migrate`."""
    if _format(db) < FORMAT:
        return True
    # Release 0.2 moved the results to the new id, and left the old id's row in `devices`.
    return any(_has_results(db, old_id) for old_id in _renamed_devices(db))


def migrate(db: sqlite3.Connection) -> None:
    """Changes nothing if the database is up to date. Call it inside a transaction."""
    for number in range(_format(db) + 1, FORMAT + 1):
        for statement in _statements(Path(__file__).with_name(f"schema_{number}.sql")):
            db.execute(statement)
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {number}")
    for old_id, device in _renamed_devices(db).items():
        _rename_device(db, old_id, device)


def current_device(stored: StoredDevice) -> StoredDevice:
    """Returns the device under today's id, which may differ from the stored one."""
    if stored.identity:
        return stored
    for reported in reported_models(stored.name, stored.vendor, stored.limits):
        if reported.id == stored.id:
            model = canonical(reported)
            return replace(stored, id=model.id, vendor=model.vendor)
    return stored


def comparable_status(status: str) -> str:
    """For telling whether a trial is already stored.

    Release 0.1 imported a failure of unknown cause as a `launch_error`. Today that is `failed`.
    """
    return "failed" if status == "launch_error" else status


def _format(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _statements(script: Path) -> Iterator[str]:
    """Splits a script, because `executescript` would end the caller's transaction."""
    statement = ""
    for line in script.read_text().splitlines(keepends=True):
        statement += line
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""


def _renamed_devices(db: sqlite3.Connection) -> dict[str, StoredDevice]:
    """Maps each id of release 0.1 in the database to its device under today's id."""
    devices = {stored_id: current_device(each) for stored_id, each in read_devices(db).items()}
    return {stored_id: each for stored_id, each in devices.items() if each.id != stored_id}


def _has_results(db: sqlite3.Connection, device_id: str) -> bool:
    return any(
        db.execute(f"SELECT 1 FROM {table} WHERE device_id = ? LIMIT 1", [device_id]).fetchall()
        for table in _TABLES_WITH_A_DEVICE
    )


def _rename_device(db: sqlite3.Connection, old_id: str, device: StoredDevice) -> None:
    values = {"old": old_id, "new": device.id, "vendor": device.vendor}
    # A search that exists under both ids becomes one search, with the rows of both.
    twins = db.execute(
        "SELECT kept.id, dropped.id FROM searches AS kept JOIN searches AS dropped "
        "USING (space, fingerprint, driver, size, dtype, objective) "
        "WHERE kept.device_id = :new AND dropped.device_id = :old",
        values,
    ).fetchall()
    for kept, dropped in twins:
        for table in _TABLES_WITH_A_SEARCH:
            move = f"UPDATE OR REPLACE {table} SET search_id = ? WHERE search_id = ?"
            db.execute(move, [kept, dropped])
        db.execute("DELETE FROM searches WHERE id = ?", [dropped])
    for table in _TABLES_WITH_A_DEVICE:
        db.execute(f"UPDATE OR REPLACE {table} SET device_id = :new WHERE device_id = :old", values)
    db.execute("UPDATE OR IGNORE devices SET id = :new, vendor = :vendor WHERE id = :old", values)
    db.execute("DELETE FROM devices WHERE id = :old", values)
