"""`cltune devices` and `cltune spaces`."""

from dataclasses import asdict
from typing import Any

import click

import tuner
from tuner.cli import shared
from tuner.errors import RequestError
from tuner.hardware import kinds
from tuner.hardware.device import KINDS, Device, matching
from tuner.text import wall_clock_note

_INTERNAL = ("position", "slot", "machine", "former_id")


@click.command()
@click.option(
    "--set-kind",
    type=(str, click.Choice([*KINDS, "auto"])),
    metavar="DEVICE cpu|apu|dgpu|auto",
    help="Override a device's kind from now on. `auto` undoes that.",
)
@shared.cluster_option
@shared.unused_db_option
@shared.json_option
def devices(set_kind: tuple[str, str] | None, cluster: str | None, as_json: bool) -> None:
    """List the OpenCL devices, their limits and memory strategies.

    \b
    cltune devices
    cltune devices --set-kind 1 apu
    cltune devices --cluster tcp://head:8786
    """
    if set_kind and cluster is not None:
        raise RequestError(
            "A kind is set for one machine. Run --set-kind there, without --cluster."
        )
    if set_kind:
        chosen = matching(set_kind[0], tuner.devices())
        if len({device.id for device in chosen}) > 1:
            raise RequestError(f"Several devices match {set_kind[0]!r}. Give an index.")
        kinds.override(chosen[0].former_id, None)
        kinds.override(chosen[0].id, next((kind for kind in KINDS if kind == set_kind[1]), None))
    found = tuner.devices(cluster)
    if as_json:
        shared.print_json([_device_json(device) for device in found])
        return
    for device in found:
        shared.print_rows(f"{device.index}  {device.name}", _device_rows(device))


def _device_json(device: Device) -> dict[str, Any]:
    facts = {name: fact for name, fact in asdict(device).items() if name not in _INTERNAL}
    faults = {name: facts[name] or None for name in ("fault", "timer_fault")}
    return {**facts, "memory": list(device.memory), **faults}


def _device_rows(device: Device) -> list[tuple[str, str]]:
    limits = (
        f"{device.compute_units} compute units, groups of {device.max_group_size}, "
        f"{device.local_memory // 1024} KiB local, {device.global_memory / 2**30:.1f} GiB global, "
        f"{device.max_buffer / 2**30:.1f} GiB a buffer, {'' if device.float64 else 'no '}float64"
    )
    return [
        *([("UNUSABLE", device.fault)] if device.fault else []),
        *([("host", f"{device.host}: {', '.join(device.workers)}")] if device.workers else []),
        ("kind", f"{device.kind}: {device.kind_reason}"),
        ("architecture", device.architecture),
        ("driver", device.driver),
        ("id", device.id),
        ("limits", limits),
        ("memory", ", ".join(device.memory)),
        *([("timer", wall_clock_note(device.timer_fault))] if device.timer_fault else []),
    ]


@click.command()
@shared.unused_db_option
@shared.json_option
def spaces(as_json: bool) -> None:
    """List the built-in spaces, with their sizes and parameters.

    \b
    cltune spaces --json
    """
    if as_json:
        fields = ("name", "description", "dims", "dtypes", "params")
        shared.print_json([{name: getattr(s, name) for name in fields} for s in tuner.spaces()])
        return
    for space in tuner.spaces():
        rows = [
            ("--size", space.size().text),
            ("--dtype", ", ".join(space.dtypes)),
            ("--input", ", ".join(buffer.name for buffer in space.inputs)),
            *(("--set", f"{name}={','.join(map(str, vs))}") for name, vs in space.params.items()),
        ]
        shared.print_rows(f"{space.name}: {space.description}", rows)
