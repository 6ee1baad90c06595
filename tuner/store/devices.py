"""The table of devices.

Release 0.1 made an id from its driver's own spelling. Such a row is read under today's id, and a
writer moves its results there. The row stays, so that the old id still selects the device.
"""

from dataclasses import replace

from sqlite_utils import Database

from tuner.store import rows
from tuner.store.stored import DEVICE_COLUMNS, StoredDevice


def read(db: Database) -> dict[str, StoredDevice]:
    """By the id that each is stored under."""
    stored = db.execute(f"SELECT {', '.join(DEVICE_COLUMNS)}, limits FROM devices")
    found = {row[0]: StoredDevice(*row).current() for row in stored}
    former: dict[str, tuple[StoredDevice, ...]] = {}
    for device in (device for device in found.values() if device.former):
        former[device.id] = former.get(device.id, ()) + device.former
    return {
        key: replace(d, former=former[d.id]) if d.id in former else d for key, d in found.items()
    }


def add(db: Database, device: StoredDevice, conflict: str) -> None:
    rows.insert(db, "devices", device.row(), conflict)
    for former in device.former:
        rows.insert(db, "devices", former.row(), "OR IGNORE")


def update_ids(db: Database) -> None:
    """If two spellings have the same search, the second keeps its id, and is still found."""
    for stored_id, device in read(db).items():
        if stored_id != device.id:
            add(db, device, "OR IGNORE")
            for table in ("searches", "probes"):
                move = f"UPDATE OR IGNORE {table} SET device_id = ? WHERE device_id = ?"
                db.execute(move, [device.id, stored_id])
