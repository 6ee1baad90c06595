"""Copies the stored files, as if 0.2.0 had written them on this machine.

The ids and keys are made as that release made them, so later ones must still read that form.
"""

import hashlib
import json
import os
import pickle
import shutil
from pathlib import Path

from common import FILES, sql

FIRST_LINE, *LINES = (FILES / "results.jsonl").read_text().splitlines()
HEAD = json.loads(FIRST_LINE)


def identity(cpu):
    facts = (cpu.vendor, cpu.name.casefold(), cpu.compute_units, 0, True)
    names = {name: getattr(cpu, name) for name in ("name", "vendor", "architecture")}
    return {"id": hashlib.sha256(repr(facts).encode()).hexdigest()[:12], **names}


def share_key(device_id, driver, cores, direct_sides):
    """Of the stored call of damp.py. 73 stands for its size."""
    host = {"chunks": 1, "memory_in": "copy", "memory_out": "copy"}
    device = ((device_id, driver), {"WG": 256, "ITEMS": 1, **host}, host)
    call = (direct_sides, True, cores, [1])
    text = repr(("damp", "fa1ba7cbefd9e4a1", [device, device], {"n": 73}, "float32", call))
    return hashlib.sha256(b"tuple" + pickle.dumps(text, 4)).hexdigest()[:16]


def copy_results(path, cpu):
    head = HEAD | {"device": HEAD["device"] | identity(cpu), "driver": cpu.driver}
    Path(path).write_text("\n".join([json.dumps(head), *LINES, ""]))


def copy_database(path, cpu):
    shutil.copyfile(FILES / "database.sqlite", path)
    here = {**identity(cpu), "driver": cpu.driver, "old": HEAD["device"]["id"]}
    names = "name = :name, vendor = :vendor, architecture = :architecture"
    sql(path, f"UPDATE devices SET id = :id, {names} WHERE id = :old", here)
    for table in ("searches", "probes", "rules"):
        update = f"UPDATE {table} SET device_id = :id, driver = :driver WHERE device_id = :old"
        sql(path, update, here)
    for sides in ([], ["memory_out"], ["chunks", "memory_in", "memory_out"]):
        old = share_key(here["old"], HEAD["driver"], 2, sides)
        new = share_key(here["id"], cpu.driver, len(os.sched_getaffinity(0)), sides)
        update = "UPDATE shares SET key = ?, devices = ? WHERE key = ? RETURNING key"
        assert sql(path, update, (new, f"{cpu.name} + {cpu.name}", old))
