"""The readers of energy counters, on folders that stand in for /sys."""

import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
from counters import counting, folder, zone

import tuner
from tuner.measure import energy
from tuner.measure.energy import Sensor, open_meter
from tuner.opencl import discovery


@pytest.fixture(autouse=True)
def sysfs(tmp_path, monkeypatch):
    monkeypatch.setenv("CLTUNE_SYSFS", str(tmp_path))
    monkeypatch.setattr(energy, "_PATIENCE_SECONDS", 0.3)


def watts(device):
    meter = replace(open_meter(device), burst=energy.BurstLength(0.4, settling_seconds=0.1))
    return meter.watts_during(lambda: time.sleep(0.4))[0]


def refusal(device):
    with pytest.raises(tuner.RequestError, match="cannot be read") as caught:
        open_meter(device)
    return str(caught.value)


def gpu(device, vendor, bus=None):
    return replace(device, kind="dgpu", vendor=vendor, slot=f"pci-0-{bus}-0" if bus else "")


def test_a_slow_counter_is_read_from_its_first_move_to_its_last():
    readings = [(ms / 1e3, (ms + 30) // 100 * 25.0) for ms in range(0, 440, 10)]
    assert Sensor(float).watts(readings) == pytest.approx(250)
    wrapped = [(at, joules % 60) for at, joules in readings]
    assert Sensor(float, wraps_at=60).watts(wrapped) == pytest.approx(250)
    assert Sensor(float).watts(readings[:10]) == 0


@pytest.mark.parametrize("late", range(6))
def test_one_late_reading_does_not_change_the_power(late):
    readings = [(n / 10 + 0.05 * (n == late), 60.0 * n) for n in range(6)]
    assert Sensor(float).watts([(-1, -60), *readings]) == pytest.approx(600)


def test_powercap_counts_packages_and_memory_once(tmp_path, device):
    rates = {
        zone(tmp_path, "intel-rapl:0", "package-0", 5_000_000): 30,
        zone(tmp_path, "intel-rapl:0:1", "dram", 5_000_000): 5,
        zone(tmp_path, "intel-rapl:1", "package-1", 5_000_000): 25,
        zone(tmp_path, "intel-rapl:0:0", "core"): 20,
        zone(tmp_path, "intel-rapl:2", "psys"): 90,
        zone(tmp_path, "intel-rapl-mmio:0", "package-0"): 30,
    }
    with counting(rates, 5_000_000):
        assert watts(device) == pytest.approx(60, rel=0.2)
        assert "and its memory" in open_meter(device).source


def test_hwmon_gives_a_cpus_sockets(tmp_path, device):
    labels = {"energy1_label": "Ecore000", "energy2_label": "Esocket0"}
    chip = folder(tmp_path, "hwmon", "hwmon3", name="zenergy", energy2_input=0, **labels)
    folder(tmp_path, "hwmon", "hwmon0", name="nvme", power1_input=7_000_000)
    with counting({chip / "energy1_input": 5, chip / "energy2_input": 50}):
        assert watts(device) == pytest.approx(50, rel=0.2)


def plug_in(root, address, driver, power=None):
    """A GPU on the PCI bus. It has a sensor if it has a power."""
    card = root / "bus" / "pci" / "devices" / f"0000:{address}"
    card.mkdir(parents=True)
    (card / "class").write_text("0x030000\n")
    (card / "vendor").write_text("0x1002\n" if driver == "amdgpu" else "0x8086\n")
    if power:
        chip = folder(root, "hwmon", f"hwmon{address}", name=driver, power1_average=power * 10**6)
        (chip / "device").symlink_to(card)


def test_an_amd_gpu_is_found_at_a_bus_that_its_driver_gives_as_negative(tmp_path, device):
    plug_in(tmp_path, "03:00.0", "amdgpu", 120)
    plug_in(tmp_path, "c3:00.0", "amdgpu", 200)
    topology = SimpleNamespace(bus=0xC3 - 256, device=0, function=0)
    handle = SimpleNamespace(extensions="cl_amd_device_attribute_query", topology_amd=topology)
    assert watts(replace(gpu(device, "AMD"), slot=discovery._pci_address(handle))) == 200


def test_intels_integrated_gpu_does_not_get_the_cards_power(tmp_path, device):
    plug_in(tmp_path, "00:02.0", "i915")
    plug_in(tmp_path, "03:00.0", "i915", 190)
    assert watts(gpu(device, "Intel")) == 190
    assert "only for a discrete GPU" in refusal(replace(gpu(device, "Intel"), kind="apu"))


@pytest.mark.parametrize(("vendor", "driver"), [("AMD", "amdgpu"), ("Intel", "xe")])
def test_an_only_sensor_may_be_another_gpus(tmp_path, device, vendor, driver):
    plug_in(tmp_path, "03:00.0", driver, 120)
    plug_in(tmp_path, "0a:00.0", driver)
    assert "Several GPUs fit" in refusal(gpu(device, vendor))


def test_nvml_is_not_asked_for_another_device(device):
    with pytest.raises(energy._UnavailableError):
        energy._position(gpu(device, "NVIDIA", "2"), [(0, 1, 0)])
    assert "NVML" not in refusal(replace(device, kind="cpu", vendor="NVIDIA"))


def test_hwmon_tells_two_gpus_apart(tmp_path, device):
    plug_in(tmp_path, "03:00.0", "amdgpu", 120)
    plug_in(tmp_path, "0a:00.0", "amdgpu", 200)
    assert "no sensor of the GPU at PCI address 0b:00.0" in refusal(gpu(device, "AMD", "b"))
    assert watts(gpu(device, "AMD", "a")) == 200
    assert "Several GPUs fit" in refusal(gpu(device, "AMD"))
    assert "no sensor of i915 or xe" in refusal(gpu(device, "Intel"))


def test_an_apu_takes_hwmon_if_powercap_is_forbidden(tmp_path, device, monkeypatch):
    counter, read = zone(tmp_path, "intel-rapl:0", "package-0"), Path.read_text

    def as_a_user(path, *arguments, **options):
        if path == counter:
            raise PermissionError(13, "Permission denied")
        return read(path, *arguments, **options)

    monkeypatch.setattr(Path, "read_text", as_a_user)
    apu = replace(device, kind="apu", vendor="AMD", slot="")
    assert f"powercap: You may not read {counter}" in refusal(apu)
    folder(tmp_path, "hwmon", "hwmon1", name="amdgpu", power1_input=15_000_000)
    assert watts(apu) == 15


def test_each_missing_or_dead_counter_is_named(tmp_path, device, db):
    with pytest.raises(tuner.RequestError, match=r"(?s)powercap: .*missing.*hwmon: .*missing"):
        tuner.search("add", device=device, objective="energy")
    assert not db.exists()
    counter = zone(tmp_path, "intel-rapl:0", "package-0")
    assert "powercap: Its counter stands still" in refusal(device)
    counter.write_text("")
    assert "holds no number" in refusal(device)


def test_a_counter_that_stops_gives_no_figure(tmp_path, device):
    with counting({zone(tmp_path, "intel-rapl:0", "package-0"): 30}):
        meter = open_meter(device)
    with pytest.raises(tuner.CltuneError, match="stopped"):
        meter.watts_during(lambda: time.sleep(0.2))


def test_nvml_gives_energy_or_else_power(device, monkeypatch):
    def millijoules(handle):
        if handle == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return int(time.perf_counter() * 50) * 6000

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 2)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", int)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPciInfo", lambda at: pynvml.nvmlPciInfo_t(bus=2 - at))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", millijoules)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPowerUsage", lambda _: 75_000)
    assert watts(gpu(device, "NVIDIA", "1")) == pytest.approx(300, rel=0.2)
    assert watts(gpu(device, "NVIDIA", "2")) == 75
    assert "lists 2 GPUs, and cannot tell" in refusal(gpu(device, "NVIDIA"))


@pytest.mark.parametrize(
    ("slot", "addresses"),
    [
        ("pci-0-0-6", [(0, 0, 5), (0, 0, 6)]),
        ("pci-0-0-30", [(0, 0, 5), (0, 0, 6)]),
        ("pci-2-0-0", [(1, 0, 0), (2, 0, 0)]),
        ("pci-0-9b-0", [(0, 0x1B, 0), (1, 0x9B, 0)]),
    ],
)
def test_a_gpu_is_found_among_others_as_virtual_machines_list_them(device, slot, addresses):
    assert energy._position(replace(device, slot=slot), addresses) == 1


def test_nvml_says_what_it_lacks(device, monkeypatch):
    def no_driver():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    absent = gpu(device, "NVIDIA", "ff")
    monkeypatch.setattr(pynvml, "nvmlInit", no_driver)
    assert "Check that nvidia-smi" in refusal(absent)
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert 'pip install ".[energy]"' in refusal(absent)
