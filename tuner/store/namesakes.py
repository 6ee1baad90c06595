"""Keeps the results of two CPU generations apart, if both report one name.

A virtual machine may call its CPU just "AMD EPYC", so all generations get one id. In a database,
the first generation is stored under that id. Each later one has its architecture appended, as in
`5565bb01ae25-haswell`. Outside the database, a device always has its own id.
"""

from dataclasses import replace
from sqlite3 import Connection

from tuner.hardware.device import Device
from tuner.store.records import AnyStored, StoredDevice, read_devices


def is_same_device(first: Device | StoredDevice, second: Device | StoredDevice) -> bool:
    """Whether they have one id, and are not known to be different CPUs."""
    if first.id != second.id:
        return False
    if first.architecture == second.architecture or not may_have_namesakes(first):
        return True
    return not (knows_architecture(first) and knows_architecture(second))


def ran_on(result: AnyStored, device: Device) -> bool:
    """Whether the result is from that device, with its present driver."""
    return result.driver == device.driver and is_same_device(result.device, device)


def may_have_namesakes(device: Device | StoredDevice) -> bool:
    """Whether it is a CPU whose name has no model number."""
    return device.kind == "cpu" and not any(map(str.isdigit, device.name))


def knows_architecture(device: Device | StoredDevice) -> bool:
    """A driver that does not know the architecture leaves the device's name in its place."""
    return device.architecture != device.name


def stored_id(db: Connection, device: Device | StoredDevice) -> str:
    first = read_devices(db).get(device.id)
    if first and not is_same_device(first, device):
        return f"{device.id}-{device.architecture}"
    return device.id


def devices_by_stored_id(db: Connection) -> dict[str, StoredDevice]:
    return {
        key: replace(device, id=key.removesuffix(f"-{device.architecture}"))
        for key, device in read_devices(db).items()
    }
