import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from support import cltune, cltune_json

from tuner.frontends import catalog
from tuner.hardware.device import NoSuchDeviceError, matching
from tuner.hardware.identity import Facts
from tuner.hardware.kinds import classify, kind_by_name
from tuner.space.problem import Problem

POCL_ICD = Path("/etc/OpenCL/vendors/pocl.icd")


@pytest.mark.parametrize(
    ("facts", "kind"),
    [
        (Facts("AMD Ryzen 7 5700G with Radeon Graphics", type="CPU", unified_memory=True), "cpu"),
        (Facts("Some New GPU", unified_memory=True), "apu"),
        (Facts("Orin", nvidia_integrated=True), "apu"),
        (Facts("gfx1035:xnack-", unified_memory=False), "apu"),
        (Facts(None, board="AMD Radeon(TM) Vega 8 Graphics"), "apu"),
        (Facts(None, board="AMD Radeon HD 8670D"), "apu"),
        (Facts("AMD Radeon 780M (radeonsi, phoenix, LLVM 19.1.7, DRM 3.61, 6.13.5)"), "apu"),
        (Facts("Apple M2 Max"), "apu"),
        (
            Facts("gfx906:sramecc+:xnack-", board="AMD Radeon Graphics", unified_memory=False),
            "dgpu",
        ),
        (Facts("gfx1030", board="AMD Radeon RX 6800 XT", unified_memory=False), "dgpu"),
        (Facts("gfx90a", board="AMD Instinct MI210"), "dgpu"),
        (Facts("Tahiti", board="AMD Radeon HD 7970"), "dgpu"),
        (Facts("Intel(R) Arc(TM) A770 Graphics", unified_memory=False), "dgpu"),
        (Facts("NVIDIA GeForce RTX 4070", unified_memory=False), "dgpu"),
    ],
)
def test_kinds(facts, kind):
    assert classify(facts)[0] == kind


NAMES = {
    "apu": "Intel(R) Arc(TM) Graphics; Intel(R) Arc(TM) 140V GPU (16GB); Intel Arc 130T; "
    "Intel(R) Arc(TM) B390 GPU; Intel(R) Arc(TM) Pro Graphics; Intel_Arc_Graphics; Iris Pro; "
    "HD Graphics 4000; AMD Radeon Vega 8; Radeon RX Vega 11; AMD Radeon (TM) Graphics; "
    "AMD Ryzen 5 2500U with Radeon Vega Mobile Gfx gfx902; AMD Radeon 890M; NVIDIA GB10; "
    "Orin Ampere sm_87; NVIDIA Thor; NVIDIA GPU Blackwell sm_121; Apple A14 GPU",
    "dgpu": "Intel(R) Arc(TM) A770 Graphics; Intel(R) Arc(TM) B580 Graphics; Intel Arc A370M; "
    "Intel(R) Arc(TM) Pro B60 Graphics; Intel(R) Iris(R) Xe MAX Graphics; A100; MI250X; W6600; "
    "Intel(R) Data Center GPU Max 1100; Radeon RX Vega; AMD Radeon Pro Vega 20; Tahiti; "
    "AMD Radeon R9 M370X Compute Engine; AMD Radeon Pro 580; AMD Radeon Graphics gfx1100; "
    "GeForce GTX 480; GeForce GT 650M; GeForce MX150; Quadro T2000; NVIDIA RTX A4000; "
    "NVIDIA GH200 480GB; AMD Instinct MI300X; ATI Radeon HD 6750M; AMD Radeon RX 7600M XT",
    None: "Intel(R) Graphics; Intel(R) Graphics [0x7d55]; AMD Custom GPU 0405; AMD Radeon R5; "
    "AMD Radeon HD 6310; Radeon Vega; AMD Instinct MI300A gfx942; GeForce 9400M; NVIDIA ION; GPU",
    "cpu": "AMD Ryzen 7 7840HS w/ Radeon 780M Graphics; Intel(R) Core(TM) Ultra 7 155H",
}


@pytest.mark.parametrize("kind", NAMES)
def test_a_name_alone_means_a_card_only_if_no_integrated_gpu_has_it(kind):
    found = {name: kind_by_name(name) for name in NAMES[kind].split("; ")}
    assert found == dict.fromkeys(found, kind)


def test_selection_never_falls_back_or_prefers_a_broken_device(device):
    cpu = replace(device, index=0, kind="cpu", id="a", name="Xeon")
    broken = replace(device, index=1, kind="dgpu", id="b", name="GPU one", fault="no compiler")
    apu = replace(device, index=2, kind="apu", id="c", name="GPU two")
    present = [cpu, broken, apu]
    assert matching(None, present) == [apu, cpu, broken]
    assert matching("gpu", present) == [apu, broken]
    assert matching("XEON", present) == matching(0, present) == [cpu]
    for selector in ("7", "GPU t?", "pu "):
        with pytest.raises(NoSuchDeviceError):
            matching(selector, present)


def test_device_limits_prune_the_space(device):
    space = catalog.resolve("convolution")
    small = replace(
        device, max_group_size=64, local_memory=4096, memory={"copy": 2**30, "persistent": 99}
    )
    problem = Problem(space, space.size(), small, "call")
    assert problem.baseline["group_x"] * problem.baseline["group_y"] == 64
    assert problem.choices["memory_in"] == ("copy",)
    assert {**problem.baseline, "group_x": 8, "group_y": 8, "local_tile": "plain"} in problem.domain
    assert {
        **problem.baseline,
        "group_x": 8,
        "group_y": 8,
        "local_tile": "plain",
        "vec": 16,
    } not in problem.domain


@pytest.fixture
def only_pocl(tmp_path):
    if not POCL_ICD.exists():
        pytest.skip("PoCL is not installed")
    (tmp_path / "vendors").mkdir()
    for name in ("a.icd", "b.icd"):
        shutil.copy(POCL_ICD, tmp_path / "vendors" / name)
    return {"OCL_ICD_VENDORS": f"{tmp_path / 'vendors'}/"}


@pytest.mark.soak
def test_a_platform_listed_twice_shows_once_and_its_kind_can_be_set(only_pocl):
    (listed,) = cltune_json("devices", env=only_pocl)
    assert (listed["kind"], listed["fault"]) == ("cpu", None)
    assert {"copy", "map", "pinned", "alloc_host", "use_host"} <= set(listed["memory"])
    assert "persistent" not in listed["memory"]
    assert "apu: set by you" in cltune("devices", "--set-kind", 0, "apu", env=only_pocl).stdout
    (changed,) = cltune_json("devices", env=only_pocl)
    assert (changed["kind"], changed["id"]) == ("apu", listed["id"])
    assert cltune_json("devices", "--set-kind", "apu", "auto", env=only_pocl) == [listed]


@pytest.mark.soak
def test_a_missing_apu_gives_a_command_that_works(only_pocl):
    request = ["--space", "convolution", "--size", "9x9", "--trials", 1]
    message = cltune("search", "--device", "apu", *request, status=2, env=only_pocl).stderr
    assert "(cpu)" in message
    cltune(*shlex.split(message.partition("Try: cltune ")[2]), env=only_pocl)


@pytest.mark.soak
def test_a_device_that_cannot_build_is_marked(only_pocl, tmp_path):
    # Its fault is remembered in the cache, which other tests share.
    broken = {
        **only_pocl,
        "XDG_CACHE_HOME": str(tmp_path),
        "POCL_EXTRA_BUILD_FLAGS": "-D__kernel=1 -Dvoid=1",
    }
    assert "cannot build a trivial kernel" in cltune_json("devices", env=broken)[0]["fault"]
    assert (
        "cltune devices" in cltune("search", "--space", "convolution", status=1, env=broken).stderr
    )


def test_no_runtime_says_what_to_install(tmp_path):
    nothing = {"OCL_ICD_VENDORS": f"{tmp_path}/", "OCL_ICD_FILENAMES": ""}
    assert "pocl-opencl-icd" in cltune("devices", status=1, env=nothing).stderr
