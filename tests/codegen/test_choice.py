"""A header picks what `tuner.best` picks. Both ask devices that only answer questions."""

import json
import subprocess
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from hardware.test_identity import DEVICES as SPELLINGS
from hardware.test_identity import DRIVERS
from headers import compiled
from support import DATA, soak_except, store
from tuner.search_spaces import _gemm_matrix

import tuner
from tuner.codegen import c_text
from tuner.frontends import catalog
from tuner.hardware.device import KINDS
from tuner.opencl.discovery import _describe
from tuner.runtime.lookup import answers
from tuner.runtime.query import Query
from tuner.space.space import built_in_names
from tuner.store.location import database_path
from tuner.store.reader import open_reader
from tuner.trial import PLAIN_HOST, describe

LISTED = json.loads((DATA / "devices.json").read_text())
# For each question: pyopencl's name of it, and the C type of the answer.
QUESTIONS = {
    "CL_DEVICE_NAME": ("name", "text"),
    "CL_DEVICE_VENDOR": ("vendor", "text"),
    "CL_DRIVER_VERSION": ("driver_version", "text"),
    "CL_DEVICE_EXTENSIONS": ("extensions", "text"),
    "0x4038": ("board_name_amd", "text"),
    "0x4000": ("compute_capability_major_nv", "cl_uint"),
    "0x4001": ("compute_capability_minor_nv", "cl_uint"),
    "0x4006": ("integrated_memory_nv", "cl_uint"),
    "0x1035": ("host_unified_memory", "cl_uint"),
    "0x1053": ("svm_capabilities", "cl_ulong"),
    **{
        f"CL_DEVICE_{name.upper()}": (name, kind)
        for kind, names in {
            "cl_uint": "max_compute_units native_vector_width_float image_support",
            "size_t": "max_work_group_size image2d_max_height image2d_max_width",
            "cl_ulong": "type local_mem_size max_constant_buffer_size global_mem_size "
            "global_mem_cache_size max_mem_alloc_size double_fp_config",
        }.items()
        for name in names.split()
    },
}
PROGRAM = """
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <stdio.h>
#include <string.h>

static cl_int answer(const void *from, size_t bytes, size_t room, void *to, size_t *length)
{
    if (length)
        *length = bytes;
    if (to && room < bytes)
        return CL_INVALID_VALUE;
    if (to)
        memcpy(to, from, bytes);
    return CL_SUCCESS;
}
#define text(value) return answer(value, sizeof value, room, to, length)
#define number(type, ...) { const type x[] = {__VA_ARGS__}; text(x); }

static cl_int ask(const void *device, cl_uint name, size_t room, void *to, size_t *length)
{
    if (name == CL_DEVICE_PLATFORM)
        return answer(&device, sizeof device, room, to, length);
    %(answers)s
    return CL_INVALID_VALUE;
}
#define clGetDeviceInfo ask
#define clGetPlatformInfo ask
#define clRetainContext(context) CL_SUCCESS
#define clReleaseContext(context) (void)context
#include "space.h"

int main(void)
{
    int number;
    long long size[8];
    while (scanf("%%d %(formats)s", &number, %(places)s) > 1) {
        space_state state;
        cl_device_id device = (cl_device_id)(size_t)number;
        cl_int error = space_create(&state, (cl_context)&state, device, %(required)s);
        %(resize)s
        if (error != CL_SUCCESS) {
            printf("error %%d\\n", error);
            space_release(&state);
            continue;
        }
        cltune_lookup *lookup = (cltune_lookup *)state.own->chooser;
        printf("%%d;%%s", (int)lookup->device.kind, lookup->device.vendor.text);
        for (int call = CLTUNE_RUN; call <= CLTUNE_ENQUEUE; call++) {
            if (cltune_find(lookup, call, 0) != CL_SUCCESS)
                return 1;
            const int item = state.own->space->sources[lookup->plan.source].item;
            cltune_describe_plan(lookup, &lookup->plan);
            printf(";%%s;%%s;%%s;%%d;%%d", lookup->description + call * CLTUNE_DESCRIPTION,
                   lookup->plan.match, lookup->plan.tuned_on, lookup->plan.chunks,
                   (int)cltune_join_lines(state.own->space, item, NULL));
        }
        printf("\\n");
        space_release(&state);
    }
    return 0;
}
"""


def handle_of(facts):
    """Stands in for a `pyopencl.Device`."""
    memory, group = facts.get("memory") or int(facts.get("gib", 8) * 2**30), facts.get("group", 256)
    vendors = {"sm": "cl_nv_device_attribute_query", "board": "cl_amd_device_attribute_query"}
    return SimpleNamespace(
        **{name: facts.get(name, "1") for name in ("name", "vendor", "driver_version")},
        platform=SimpleNamespace(
            name=facts.get("platform", "Some platform"),
            version=facts.get("platform_version", "OpenCL 3.0 "),
        ),
        version="OpenCL 3.0 ",
        available=True,
        compiler_available=True,
        extensions=" ".join(name for key, name in vendors.items() if key in facts),
        board_name_amd=facts.get("board", ""),
        compute_capability_major_nv=facts.get("sm", [0, 0])[0],
        compute_capability_minor_nv=facts.get("sm", [0, 0])[1],
        integrated_memory_nv=facts.get("integrated", False),
        host_unified_memory=facts.get("unified", False),
        svm_capabilities=facts.get("svm", 0),
        type=cl.device_type.CPU if facts.get("cpu") else cl.device_type.GPU,
        max_compute_units=facts["units"],
        native_vector_width_float=facts.get("width", 1),
        max_work_group_size=group,
        max_work_item_sizes=[group, group, 64],
        local_mem_size=facts.get("local", 32768),
        max_constant_buffer_size=65536,
        global_mem_size=memory,
        global_mem_cache_size=2**20,
        max_mem_alloc_size=memory // 4,
        double_fp_config=63 * facts.get("float64", True),
        image_support=facts.get("images", 16384) > 0,
        image2d_max_height=facts.get("images", 16384),
        image2d_max_width=facts.get("images", 16384),
    )


def device_of(facts):
    return _describe(handle_of(facts), 0, (0, 0), {})


def answers_in_c(listed):
    for number, handle in enumerate(map(handle_of, listed), 1):
        yield f"if ((size_t)device == {number}) switch (name) {{"
        yield f"case CL_PLATFORM_NAME: text({c_text.string(handle.platform.name)});"
        yield f"case CL_PLATFORM_VERSION: text({c_text.string(handle.platform.version)});"
        sides = ", ".join(map(str, handle.max_work_item_sizes))
        yield f"case CL_DEVICE_MAX_WORK_ITEM_SIZES: number(size_t, {sides})"
        for question, (name, kind) in QUESTIONS.items():
            value = getattr(handle, name)
            is_text = kind == "text"
            reply = f"text({c_text.string(value)});" if is_text else f"number({kind}, {int(value)})"
            yield f"case {question}: {reply}"
        yield "}"


def chosen_in_c(folder, space, listed, cases, options=()):
    names = [*space.dims, *options]
    sizes = [f"size[{at}]" for at in range(len(names))]
    resize = f"error = error ? error : space_resize_all(&state, {', '.join(sizes)});"
    parts = {
        "answers": "\n".join(answers_in_c(listed)),
        "formats": " %lld" * len(names),
        "places": ", ".join(f"&{each}" for each in sizes),
        "required": ", ".join(sizes[: len(space.dims)]),
        "resize": resize if options else "",
    }
    lines = (" ".join(map(str, [at + 1, *(size.values[x] for x in names)])) for at, size in cases)
    program = compiled(folder, "c", PROGRAM % parts, optimized=False)
    return subprocess.check_output([program], input="\n".join(lines), text=True).splitlines()


def chosen_in_python(space, device, size, objective=None):
    try:
        found = tuner.best(
            space, device=device, size=size.dims, dtype=size.dtype, objective=objective
        )
    except tuner.RequestError:
        return f"error {cl.status_code.INVALID_BUFFER_SIZE}"
    parts = [KINDS.index(device.kind), device.vendor]
    # A call on device arrays prefers results of the kernel alone, as in `tuner.load`.
    query = Query(space, size, device, objective, "kernel")
    with open_reader(database_path(None)) as reader:
        resident = next(answers(reader, query))
    plain = {name: x for name, x in PLAIN_HOST.items() if space.split or name != "chunks"}
    own = {name: found.config[name] for name in space.params}
    host = {name: found.config.get(name, x) for name, x in plain.items()}
    plan = Query(space, size, device, objective).plan(found)
    chunks = len(plan.overlap.chunks) if plan.overlap else 1
    parts += [describe(own | host), found.match, found.tuned_on or "", chunks, len(plan.source)]
    parts += [describe({name: resident.config[name] for name in space.params}), resident.match]
    parts += [resident.tuned_on or "", 1, len(query.plan(resident).source)]
    return ";".join(map(str, parts))


def drawn_sizes(space, rng, count, dtype=None, options=()):
    """Stored sizes, their neighbours, and others from tiny to large."""
    with open_reader(database_path(None)) as reader:
        stored = [search.size.dims for search in reader.searches(space.name)] or [space.dims]
    while count:
        near = stored[rng.integers(len(stored))]
        dims = [
            {name: near[name] for name in space.dims},
            {name: max(1, int(near[name] * 2 ** rng.uniform(-2, 2))) for name in space.dims},
            {name: int(2 ** rng.uniform(0, rng.choice([5, 9, 14]))) for name in space.dims},
            {name: 2 ** int(rng.integers(14)) for name in space.dims},
        ][rng.choice(4, p=[0.15, 0.25, 0.45, 0.15])]
        dims |= {"filter": int(dims["filter"] % 32 | 1)} if "filter" in dims else {}
        dims |= {name: int(rng.choice(values)) for name, values in dict(options).items()}
        size = space.size(None, dtype).changed(dims)
        if not space.broken_limit(size):
            count -= 1
            yield size


def require_equal_choices(folder, name, listed, count, options=(), objective=None, dtype=None):
    space, rng = catalog.resolve(name), np.random.default_rng(0)
    request = {"objective": objective, "dtype": dtype, "include": dict(options), "name": "space"}
    tuner.export(name, device="all", size="any", out=folder / "space.h", **request)
    cases = [
        (at, size)
        for at in range(len(listed))
        for size in drawn_sizes(space, rng, count, dtype, options)
    ]
    devices = [*map(device_of, listed)]
    in_c = chosen_in_c(folder, space, listed, cases, options)
    in_python = [chosen_in_python(space, devices[at], size, objective) for at, size in cases]
    pairs = zip(cases, in_c, in_python, strict=True)
    differences = [
        f"{size}\n{ours}\n{theirs}" for (_, size), ours, theirs in pairs if ours != theirs
    ]
    assert not len(differences), "\n".join(differences[:10])
    return {line.split(";")[3] for line in in_c if ";" in line}


@pytest.mark.parametrize("name", soak_except(built_in_names(), "transpose"))
def test_with_the_starter_results(name, tmp_path, monkeypatch, request):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    matches = require_equal_choices(
        tmp_path, name, LISTED, request.config.getoption("--sizes") or 40
    )
    assert matches >= {"rule", "other_driver", "same_vendor", "same_kind", "other_kind", "default"}


@pytest.mark.soak
def test_with_matrix_units(tmp_path, monkeypatch):
    monkeypatch.setattr(_gemm_matrix, "_passes_the_test", lambda *_: True)
    gpu = {"name": "GPU", "vendor": "NVIDIA", "units": 100, "group": 1024, "local": 49152}
    listed = [{**gpu, "sm": [major, 0]} for major in (7, 8, 9, 12)]
    assert require_equal_choices(tmp_path, "gemm", listed, 100, dtype="float16") == {"default"}


@pytest.mark.soak
def test_with_optional_dimensions(tmp_path, monkeypatch):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    options = {"axis": [0, 1], "batch": [1, 2, 50]}
    assert "default" in require_equal_choices(tmp_path, "reduction", LISTED, 20, options)


@pytest.mark.soak
@pytest.mark.parametrize("objective", [None, "kernel", "stream"])
def test_with_the_users_own_results(db, tmp_path, monkeypatch, objective):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    rng, space = np.random.default_rng(1), catalog.resolve("add")
    for device in map(device_of, LISTED[3::2]):
        for _ in range(3):
            size = [int(rng.choice([64, 700, 4096])) for _ in space.dims]
            goal, dtype = str(rng.choice(["call", "call", "kernel", "stream"])), "float32"
            dtype = "float64" if device.float64 and rng.random() < 0.2 else dtype
            problem = Query(space, space.size(size, dtype), device, goal).problem(goal)
            configs = map(problem.domain.config, problem.domain.draw(rng, 12))
            timed = [(config, float(rng.uniform(1, 2))) for config in configs]
            store(db, space, device, size, *timed, objective=goal, dtype=dtype)
    matches = require_equal_choices(tmp_path, "add", LISTED, 15, objective=objective)
    assert matches >= {"exact", "nearest_size"}


SIMILAR_NAMES = [
    "Intel(R) Graphics",
    "Intel(R) Graphics [0x7d55]",
    "Mesa Intel(R) Graphics (MTL)",
    "Mesa Intel(R) Graphics (LNL)",
    "QUALCOMM Adreno(TM)",
    "QUALCOMM Adreno(TM) 620",
]


def test_results_of_narrower_vectors_are_not_exact_on_a_cpu_of_the_same_name(db, tmp_path):
    listed = [
        {"name": f"cpu-{chip}-Xeon", "vendor": "Intel", "units": 8, "cpu": True, "width": width}
        for chip, width in (("skylake", 8), ("skylake-avx512", 16))
    ]
    space, narrow, file = catalog.resolve("histogram"), device_of(listed[0]), tmp_path / "a.jsonl"
    store(db, space, narrow, None, ({}, 1.0))
    tuner.export(format="results", device=narrow, out=file)
    db.unlink()
    request = {"device": "all", "size": "any", "name": "space", "results": file}
    tuner.export(space, out=tmp_path / "space.h", **request)
    lines = chosen_in_c(tmp_path, space, listed, [(at, space.size()) for at in (0, 1)])
    assert [line.split(";")[3] for line in lines] == ["exact", "same_vendor"]


def test_the_name_of_a_chip_is_no_part_of_anothers(db, tmp_path):
    listed = [
        {"name": name, "vendor": "Intel", "units": 8, "cpu": True}
        for name in ("cpu-skylake-Core", "cpu-skylake-avx512-Xeon", "cpu-skylake-Pentium")
    ]
    space = catalog.resolve("histogram")
    store(db, space, device_of(listed[0]), None, ({}, 1.0))
    tuner.export(space, out=tmp_path / "space.h", device="all", size="any", name="space")
    lines = chosen_in_c(tmp_path, space, listed, [(at, space.size()) for at in (1, 2)])
    assert [line.split(";")[3] for line in lines] == ["same_vendor", "same_architecture"]


def test_a_header_tells_its_devices_apart(db, tmp_path):
    """Each model has a search under its first spelling. Another spelling is another driver's."""
    models = [
        [
            {"name": name, "vendor": vendor, "units": units, "cpu": kind == "cpu"}
            | {"unified": kind == "apu", "driver_version": str(number)}
            for number, (name, vendor, units) in enumerate(spellings)
        ]
        for kind, *spellings in SPELLINGS
    ]
    for number, (platform, version, driver, _) in enumerate(DRIVERS):
        versions = {"platform_version": version, "driver_version": driver}
        models.append([{"name": f"GPU {number}", "units": 8, "platform": platform, **versions}])
    models.append([{"name": "Microsoft Basic Render Driver", "units": 1, "unified": True}])
    # Each of these names is a part of the next, or differs from it only in its last part.
    for name in SIMILAR_NAMES:
        models.append([{"name": name, "vendor": "Intel", "units": 7, "unified": True}])
    models.append([{"name": "llvmpipe (LLVM 15.0.6, 256 bits)", "units": 1, "cpu": True}])
    space = catalog.resolve("histogram")
    for first, *_ in models:
        store(db, space, device_of(first), None, ({}, 1.0))
    tuner.export(space, device="all", size="any", name="space", out=tmp_path / "space.h")
    listed = [facts for spellings in models for facts in spellings]
    cases = [(at, space.size()) for at in range(len(listed))]
    in_c = chosen_in_c(tmp_path, space, listed, cases)
    matches = Counter(line.split(";")[3] for line in in_c)
    assert matches["exact"] == len(models)
    # Where it does not know the model, it has at least the chip.
    assert matches.keys() <= {"exact", "other_driver", "same_architecture"}
    assert matches["other_driver"] > 2 * matches["same_architecture"]
    for first, *_ in models:
        assert in_c[listed.index(first)] == chosen_in_python(space, device_of(first), space.size())
