"""Keeps the results of two CPU generations apart, if both report one name.

A virtual machine may call its CPU just "AMD EPYC", so its generations get one id. In a database,
one of them holds that id. Each other one has its architecture appended, as in `5565bb01-haswell`.
"""

from dataclasses import replace
from sqlite3 import Connection
from typing import TypeVar

from tuner.store.migrations import TABLES_WITH_A_DEVICE, rename_device
from tuner.store.records import StoredDevice, StoredProbe, StoredRule, StoredSearch, read_devices

Stored = TypeVar("Stored", StoredSearch, StoredRule, StoredProbe)


def as_imported(db: Connection, stored: Stored) -> Stored:
    """Returns a result with the device id under which this database keeps that generation."""
    device = stored.device
    if not _is_anonymous(device):
        return stored
    plain, known = replace(device, id=device.plain_id), read_devices(db)
    if _apart(plain).id in known or _other_holder(db, plain, stored.driver):
        device = _apart(plain)
    elif plain.id in known:
        device = plain
    return replace(stored, device=device)


def claim_id(db: Connection, device: StoredDevice, driver: str) -> None:
    """A device that is present takes the plain id, because lookups ask for that."""
    if _is_anonymous(device) and (holder := _other_holder(db, device, driver)):
        rename_device(db, holder.id, _apart(holder))
        rename_device(db, _apart(device).id, device)


def _is_anonymous(device: StoredDevice) -> bool:
    return device.kind == "cpu" and not any(map(str.isdigit, device.name))


def _apart(device: StoredDevice) -> StoredDevice:
    return replace(device, id=f"{device.id}-{device.architecture}")


def _other_holder(db: Connection, device: StoredDevice, driver: str) -> StoredDevice | None:
    """Returns the CPU of another generation that holds the device's id, if there is one."""
    holder = read_devices(db).get(device.id)
    if holder is None or holder.architecture == device.architecture:
        return None
    # Two drivers may name one architecture differently, so only one driver's names compare.
    queries = (f"SELECT driver FROM {name} WHERE device_id = :id" for name in TABLES_WITH_A_DEVICE)
    drivers = db.execute(" UNION ".join(queries), {"id": device.id}).fetchall()
    return holder if [*map(tuple, drivers)] == [(driver,)] else None
