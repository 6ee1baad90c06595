"""Which of several drivers is taken. Each is PoCL, which pretends to be another."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support import DATA, cltune, cltune_json, sql, store

import tuner
from tuner.hardware.device import NoSuchDeviceError, matching
from tuner.opencl import discovery

CARD = {"name": "Radeon RX 580", "vendor": "AMD", "type": 4, "host_unified_memory": 0}
NATIVE = {**CARD, "platform": "rusticl"}
CLOVER = {**CARD, "platform": "Clover", "version": "OpenCL 1.1 Mesa 22.3.6", "builds": False}
BROKEN = {**CARD, "platform": "AMD Accelerated", "builds": False}
LAYERED = {**CARD, "platform": "OpenCLOn12", "vendor": "Microsoft"}
EMULATOR = {"platform": "Intel(R) FPGA", "name": "Intel(R) FPGA Emulation Device", "type": 8}
SOFTWARE = {"platform": "OpenCLOn12", "name": "Microsoft Basic Render Driver", "type": 4}
ACCELERATOR = {"platform": "Some cards", "name": "Card", "type": 8, "host_unified_memory": 0}
CPU = {"platform": "Portable Computing Language", "type": 2}
ADD = ["--space", "add", "--size", "8x8"]


@pytest.fixture(autouse=True)
def faults(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "cltune" / "faults"


@pytest.fixture
def listed(queue):
    """Lists pretended devices in this process, for a choice that needs no worker."""

    class Handle:
        def __init__(self, platform, platform_version="OpenCL 3.0", **facts):
            self.platform = SimpleNamespace(name=platform, version=platform_version)
            vars(self).update(facts)

        def __getattr__(self, name):
            return getattr(queue.device, name)

    def devices(*pretended):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(discovery, "_platforms", lambda: [[Handle(**each)] for each in pretended])
            return discovery.list_devices()

    return devices


def listing(*devices):
    """The environment in which a new process and its workers see these devices."""
    return {"PYTHONPATH": str(DATA / "several_drivers"), "PRETEND_DEVICES": json.dumps(devices)}


def printed(env, code):
    command = [sys.executable, "-c", f"import numpy as np, tuner\n{code}"]
    return subprocess.check_output(command, env={**os.environ, **env}, text=True).split()


LOADS = """
for selector in %r:
    add = tuner.load("add", device=selector)
    assert add(np.ones((8, 8), np.float32), np.ones((8, 8), np.float32)).sum() == 128
    print(add.found.device.index)
"""
BEST = "print(tuner.best('add').device.index)"


@pytest.mark.soak
def test_a_working_native_driver_is_taken_by_any_way_of_asking(db):
    env = listing(CLOVER, BROKEN, LAYERED, SOFTWARE, NATIVE)
    assert printed(env, LOADS % [None, "gpu", "rx 580", "fastest"] + BEST) == ["4"] * 5
    cltune("search", *ADD, "--trials", 1, env=env)
    assert sql(db, "SELECT substr(driver, 1, 7) FROM searches") == [("rusticl",)]


@pytest.mark.soak
def test_all_devices_are_the_real_ones_and_a_check_finds_their_working_driver(db):
    env = listing(CLOVER, EMULATOR, LAYERED, NATIVE)
    done = cltune("search", *ADD, "--device", "all", "--trials", 1, env=env)
    assert "Its index, 1, selects it" in " ".join(done.stdout.split())
    assert sql(db, "SELECT substr(driver, 1, 7) FROM searches") == [("rusticl",)]
    assert cltune_json("best", *ADD, "--device", "fastest", env=env)["match"] == "exact"
    updated = listing(CLOVER, {**NATIVE, "driver_version": "99"})
    assert "rusticl 99" in cltune("check", *ADD, "--tolerance", 1000, env=updated).stdout


def test_a_cpu_goes_before_emulators_and_accelerators(listed):
    present = listed(EMULATOR, SOFTWARE, ACCELERATOR, CPU)
    assert [matching(each, present)[0].index for each in (None, "cpu", "emulation")] == [3, 3, 0]
    with pytest.raises(NoSuchDeviceError, match="No device matches"):
        matching("apu", present)


def test_a_gpu_with_only_a_layered_driver_goes_before_the_cpu(listed):
    assert matching(None, listed(CPU, LAYERED))[0].index == 1


@pytest.mark.soak
def test_a_driver_that_is_too_old_is_named():
    env = listing(CLOVER, CPU)
    message = cltune("search", *ADD, "--device", "gpu", status=1, env=env).stderr
    assert "needs OpenCL 1.2" in " ".join(message.split())
    load = "try: tuner.load('add', device='gpu')\nexcept tuner.CltuneError as error: print(error)"
    assert "needs OpenCL 1.2" in " ".join(printed(env, load))


@pytest.mark.soak
def test_a_later_lookup_starts_no_worker_until_a_fault_is_old(faults):
    assert printed(listing(BROKEN, CPU), BEST) == ["1"]
    repaired = listing({**BROKEN, "builds": True}, CPU)
    assert printed(repaired, f"import subprocess; subprocess.Popen.__init__ = None\n{BEST}") == [
        "1"
    ]
    for marker in faults.iterdir():
        os.utime(marker, (0, 0))
    assert printed(repaired, BEST) == ["0"]


def test_an_update_of_macos_is_another_driver(listed, device, db):
    apple = {**CARD, "platform": "Apple", "driver_version": "1.2 1.0"}
    (old,) = listed({**apple, "platform_version": "OpenCL 1.2 (Aug  8 2022 21:29:33)"})
    (new,) = listed({**apple, "platform_version": "OpenCL 1.2 (Nov  9 2024 22:11:50)"})
    assert old.id == new.id
    before, after = replace(device, driver=old.driver), replace(device, driver=new.driver)
    store(db, "add", before, "8x8", ({}, 1))
    assert tuner.best("add", device=before, size="8x8").match == "exact"
    assert tuner.best("add", device=after, size="8x8").match == "other_driver"
