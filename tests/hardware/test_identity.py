"""One model of device has one id, whichever driver describes it."""

import json
from dataclasses import replace

import pytest

from tuner.hardware.device import NoSuchDeviceError, matching
from tuner.hardware.identity import Facts, as_reported, canonical, driver_name, model_name
from tuner.hardware.kinds import architecture
from tuner.opencl import discovery

MESA = "LLVM 19.1.7, DRM 3.61, 6.13.5"
AMD, INTEL = "Advanced Micro Devices, Inc.", "Intel(R) Corporation"
# For each device, its kind and then each driver's name, vendor and compute units.
DEVICES = [
    [
        "apu",
        (f"AMD Radeon Graphics (radeonsi, gfx1151, {MESA})", "AMD", 40),
        (f"Radeon 8060S Graphics (radeonsi, gfx1151, {MESA})", "AMD", 40),
        ("Radeon 8060S Graphics (radeonsi, strix_halo, ACO, DRM 3.64, 6.17.1)", "AMD", 40),
        ("gfx1151", AMD, 20),
    ],
    [
        "apu",
        (f"AMD Radeon Graphics (gfx1103_r1, {MESA})", "AMD", 12),
        (f"AMD Radeon 780M (radeonsi, phoenix, {MESA})", "AMD", 12),
        ("gfx1103", AMD, 6),
        ("gfx1103", AMD, 12),
    ],
    ["apu", (f"AMD Radeon 760M (radeonsi, phoenix, {MESA})", "AMD", 8), ("gfx1103", AMD, 4)],
    ["apu", (f"AMD Radeon 740M (radeonsi, phoenix2, {MESA})", "AMD", 4), ("gfx1103", AMD, 2)],
    [
        "apu",
        (f"AMD Radeon Graphics (radeonsi, renoir, {MESA})", "AMD", 6),
        ("AMD RENOIR (DRM 3.40.0, 5.10.0, LLVM 11.0.1)", "AMD", 6),
        ("gfx90c:xnack-", AMD, 6),
        ("gfx902:xnack+", AMD, 26),
    ],
    ["apu", (f"AMD Radeon Vega 6 (raven, {MESA})", "AMD", 6), ("gfx902-xnack", AMD, 6)],
    ["apu", ("Spectre", AMD, 8), (f"AMD Radeon R7 Graphics (kaveri, {MESA})", "AMD", 8)],
    ["dgpu", ("gfx1100", AMD, 48), (f"Radeon RX 7900 XTX (radeonsi, navi31, {MESA})", "AMD", 96)],
    ["dgpu", ("GeForce GTX 1650", "NVIDIA", 16), ("NVIDIA GeForce GTX 1650", "NVIDIA Corp.", 16)],
    ["dgpu", ("Tesla T4", "NVIDIA", 40), ("NVIDIA Tesla T4", "NVIDIA", 40)],
    [
        "apu",
        ("Intel(R) Iris(R) Xe Graphics", INTEL, 96),
        ("Intel(R) Iris(R) Xe Graphics [0x9a49]", INTEL, 96),
        ("Mesa Intel(R) Iris(R) Xe Graphics (TGL GT2)", "Intel", 96),
    ],
    ["apu", ("Intel(R) Graphics [0x46a6]", INTEL, 96)],
    ["apu", ("Intel(R) Graphics [0xa7a0]", INTEL, 96)],
    ["apu", ("Apple M1", "Apple", 8), ("Apple M1 (G13G B1)", "Apple", 8)],
    ["apu", ("Apple M1 Pro", "Apple", 8)],
    [
        "cpu",
        ("cpu-znver3-AMD Ryzen 7 5700G with Radeon Graphics", "AuthenticAMD", 16),
        ("AMD Ryzen 7 5700G with Radeon Graphics         ", INTEL, 16),
        ("cpu--AMD Ryzen 7 5700G with Radeon Graphics", "AuthenticAMD", 16),
    ],
    *(
        ["cpu", *((name, vendor, 4) for name in names.split())]
        for vendor, names in [
            ("ARM", "pthread-cortex-a76 cpu--cortex-a76 cpu-cortex-a76-cortex-a76 pthread-0xd0b"),
            ("ARM", "pthread-cortex-a72 cpu-generic-cortex-a72 cpu-minimal--cortex-a72"),
            ("ARM", "pthread-0xd0c cpu--0xd0c cpu-neoverse-n1-0xd0c cpu--neoverse-n1"),
            ("ARM", "pthread-cortex-a32 pthread-0xd01"),
            ("0x48", "pthread-0xd01 cpu--0xd01 cpu-tsv110-0xd01"),
            ("0x61", "pthread-0x000 cpu--0x000"),
            ("ARM", "pthread cpu"),
        ]
    ),
]
# A platform's name and version, its driver's version, and what cltune makes of them.
DRIVERS = [
    ("Apple", "OpenCL 1.2 (Aug  8 2022)", "1.2 1.0", "Apple 1.2 1.0 (Aug 8 2022)"),
    ("ARM Platform", "OpenCL 3.0 v1.g6p0-01eac0", "3.0", "ARM Platform 3.0 v1.g6p0-01eac0"),
    ("Unheard of", "OpenCL 2.0 build 7", "1.0.0", "Unheard of 1.0.0 build 7"),
    ("PowerVR Rogue", "OpenCL 1.2 ", "1.5@3830101", "PowerVR Rogue 1.5@3830101"),
    ("Vivante", "OpenCL 1.2 V6.4.3", "OpenCL 1.2 V6.4.3", "Vivante OpenCL 1.2 V6.4.3"),
    ("NVIDIA CUDA", "OpenCL 3.0 CUDA 13.0.97", "580.178.04", "NVIDIA CUDA 580.178.04"),
    ("Intel(R) OpenCL", "OpenCL 3.0 LINUX", "2025.20.8.0", "Intel(R) OpenCL 2025.20.8.0"),
]


def model_id(facts, kind):
    return canonical(as_reported(facts, kind)).id


def test_each_device_has_one_id_and_no_two_share_one():
    ids = [
        {model_id(Facts(n, vendor=v, compute_units=units), kind) for n, v, units in spellings}
        for kind, *spellings in DEVICES
    ]
    assert [device for device, own in zip(DEVICES, ids, strict=True) if len(own) > 1] == []
    assert len(set.union(*ids)) == len(DEVICES)


@pytest.mark.parametrize(
    "spellings",
    [
        ["gfx909", "gfx909-xnack", "gfx909:xnack+", " gfx909 \0"],
        [
            "pthread-haswell-Intel(R) Core(TM) i7-4770",
            "cpu-skylake-avx512-Intel(R) Core(TM) i7-4770",
            "Intel(R)  Core(TM) i7-4770",
        ],
        [
            "AMD Radeon Graphics (radeonsi, raven, LLVM 17.0.6, DRM 3.57, 6.8.0)",
            "AMD Radeon Graphics (raven, LLVM 15.0.7, DRM 3.49, 6.1.0-13-amd64)",
        ],
    ],
)
def test_one_device_with_several_spellings_has_one_identity(spellings):
    facts = [
        Facts(name, vendor="AMD", global_memory=2**30 << i) for i, name in enumerate(spellings)
    ]
    assert len({model_id(each, "apu") for each in facts}) == 1, [*map(model_name, facts)]


def test_different_devices_with_one_name_have_two_identities():
    card = Facts("GeForce", compute_units=28, global_memory=12 * 2**30)
    others = [card, replace(card, compute_units=30), replace(card, global_memory=8 * 2**30)]
    assert len({model_id(facts, "dgpu") for facts in others}) == 3
    chips = [
        Facts(f"AMD Radeon Graphics (radeonsi, {chip}, LLVM 18.1.8)")
        for chip in ("raven", "renoir")
    ]
    assert model_id(chips[0], "apu") != model_id(chips[1], "apu")
    assert architecture(chips[1]) == "renoir"


def test_a_driver_is_named_by_the_version_that_its_updates_change():
    assert [driver_name(*row[:3]) for row in DRIVERS] == [row[3] for row in DRIVERS]


def test_a_kind_that_was_set_for_an_id_of_release_0_1_holds_until_it_is_undone(
    tmp_path, monkeypatch
):
    name, old_id = f"AMD Radeon Graphics (radeonsi, gfx1103_r1, {MESA})", "9207a909cdcf"
    facts = Facts(name, vendor="AMD", type="GPU", compute_units=12)
    monkeypatch.setattr(discovery, "_facts", lambda handle: facts)
    (tmp_path / "config" / "cltune").mkdir(parents=True)
    (tmp_path / "config" / "cltune" / "kinds.json").write_text(json.dumps({old_id: "dgpu"}))
    listed = discovery.list_devices()[0]
    assert listed.kind == "dgpu"
    assert matching(listed.id, [listed]) == [listed]
    with pytest.raises(NoSuchDeviceError):
        matching(old_id, [listed])
    discovery.set_kind(listed, None)
    assert discovery.list_devices()[0].kind == "apu"
