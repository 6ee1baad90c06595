"""Headers on a driver that they were not exported for, and two headers in one source file."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest
from headers import CC, run_in_main
from support import soak_except, store

import tuner

# With FAULT, it stands for a kernel that this driver miscomputes.
SOURCE = """
__kernel void rows(__global const ELEMENT *x, __global float *y, float a, int rows, int cols)
{
    float sum = 0;
    if (get_global_id(0) >= rows || (FAULT == 3 && get_global_id(0) == 1))
        return;
    const int end = FAULT == 2 ? min(cols, 1024) : FAULT == 5 ? cols & -4 : cols;
    for (int j = FAULT == 1; j < end; j++)
        sum += x[get_global_id(0) * cols + j];
    y[get_global_id(0)] = a * sum;
}
"""
RUN = """
rows_state state;
static %(element)s x[300 * %(cols)d];
float y[300] = {0};
for (int i = 0; i < 300 * %(cols)d; i++)
    x[i] = 1;
OK(rows_create(&state, context, device, 300, %(cols)d));
OK(rows_run(&state, x, y, 2));
printf("%%g %%d", y[1], (int)state.own->plans[CLTUNE_RUN].config);
OK(rows_release(&state));
"""
# Apple's driver may skip a fill that has no event, and compiles for the GPU in clCreateKernel.
APPLE = """
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <stdlib.h>
#include <string.h>

static inline cl_int fill(cl_command_queue queue, cl_mem buffer, const void *pattern, size_t size,
    size_t offset, size_t bytes, cl_uint count, const cl_event *waits, cl_event *event)
{
    pattern = event ? pattern : "\\x7b";
    return clEnqueueFillBuffer(queue, buffer, pattern, size, offset, bytes, count, waits, event);
}

static inline cl_kernel create(cl_program program, const char *name, cl_int *error)
{
    static char source[1 << 16];
    clGetProgramInfo(program, CL_PROGRAM_SOURCE, sizeof source, source, NULL);
    *error = CL_INVALID_KERNEL;
    return strstr(source, "#define FAULT 4") ? NULL : clCreateKernel(program, name, error);
}
#define clEnqueueFillBuffer fill
#define clCreateKernel create
"""


def row_sums(element="float", fill=None, **changes):
    dtype = {"float": "f4", "int": "i4", "char": "i1"}[element]
    x = tuner.Buffer("x", "in", ["rows", "cols"], dtype=dtype, fill=fill)
    arguments = ["x", "y", tuner.Scalar("a", np.float32(3)), "rows", "cols"]
    return tuner.Space(
        "rows",
        source=SOURCE.replace("ELEMENT", element),
        params={"WG": [16, 64], "FAULT": [0, 1, 2, 3, 4, 5]},
        dims={"rows": 300, "cols": 600},
        buffers=[x, tuner.Buffer("y", "out", ["rows"])],
        launches=[tuner.Launch("rows", args=arguments, global_size="rows", local_size="WG")],
        reference=lambda x, a: a * x.sum(1),
        any_size=True,
        **changes,
    )


def ran(folder, device, cols, element="float", language="c", before=()):
    """Returns a row's result, and the number of the config that ran."""
    code = RUN % {"cols": cols, "element": element}
    printed = run_in_main(folder, language, device, [*before, "rows"], code, leaks=True)
    return [*map(float, printed.split())]


@pytest.mark.parametrize(
    "case",
    soak_except(
        [(size, fault) for size in ("any", "one", "one, all devices") for fault in range(4)],
        ("any", 1),
        ("one", 2),
    ),
)
def test_a_config_from_another_driver_runs_only_if_it_agrees(device, db, tmp_path, case):
    (size, fault), space = case, row_sums()
    other = replace(device, id="other", name="Other", driver="Another 1.0", index=-1)
    store(db, space, other, (300, 3000), ({"WG": 64, "FAULT": fault}, 1.0))
    request = {"size": "any" if size == "any" else (300, 3000)}
    request["device"] = "Other" if size == "one" else "all"
    tuner.export(space, out=tmp_path / "rows.h", **request)
    result, config = ran(
        tmp_path, device, 3000, language="asan" if (fault, device.kind) == (3, "cpu") else "c"
    )
    assert result == 6000
    # The plain config has the number 0.
    assert (config == 0) == bool(fault)


@pytest.mark.soak
def test_a_header_compares_its_own_devices_winner_at_a_longer_size(device, db, tmp_path):
    store(db, row_sums(), device, (300, 600), ({"FAULT": 2}, 1.0))
    tuner.export(row_sums(), out=tmp_path / "rows.h", size="any")
    assert ran(tmp_path, device, 1000) == [2000, 1]
    assert ran(tmp_path, device, 3000) == [6000, 0]


@pytest.mark.soak
def test_a_config_that_cannot_be_compared_serves_only_its_own_device(device, db, tmp_path):
    """Random integers may be invalid indices, so a header makes none."""
    space = row_sums("int")
    store(db, space, replace(device, driver="Another 1.0"), (300, 600), ({"FAULT": 1}, 1.0))
    tuner.export(space, out=tmp_path / "rows.h", size="any", device="all")
    assert ran(tmp_path, device, 600, "int") == [1200, 0]
    store(db, space, device, (300, 600), ({"WG": 64}, 1.0))
    tuner.export(space, out=tmp_path / "rows.h", size="any", device="all")
    assert ran(tmp_path, device, 600, "int")[1] > 0
    assert ran(tmp_path, device, 601, "int") == [1202, 0]


@pytest.mark.soak
def test_a_header_makes_no_bytes_that_are_larger_than_the_users(device, db, tmp_path):
    labels = row_sums("char", lambda rng, shape: rng.integers(10, size=shape))
    store(db, labels, replace(device, driver="Another 1.0"), (300, 600), ({"WG": 64}, 1.0))
    tuner.export(labels, out=tmp_path / "rows.h", size="any", device="all")
    assert ran(tmp_path, device, 600, "cl_char") == [1200, 0]


@pytest.mark.soak
def test_a_more_ragged_size_is_compared_again(device, db, tmp_path):
    other = replace(device, id="other", name="Other", index=-1)
    store(db, row_sums(), other, (300, 1024), ({"FAULT": 5}, 1.0))
    tuner.export(row_sums(), out=tmp_path / "rows.h", size="any", device="all")
    again = "OK(rows_resize(&state, 300, 1021)); OK(rows_run(&state, x, y, 2));\nprintf"
    code = RUN.replace("printf", again) % {"cols": 1024, "element": "float"}
    assert run_in_main(tmp_path, "c", device, ["rows"], code) == "2042 0"


@pytest.mark.soak
@pytest.mark.parametrize("size", ["any", (300, 600)])
def test_a_baseline_that_a_search_found_wrong_judges_nothing(device, db, tmp_path, size):
    space = row_sums(baseline={"FAULT": 1})
    other = replace(device, id="other", name="Other", index=-1)
    store(db, space, other, (300, 600), ({}, 0), ({"FAULT": 0}, 2.0), ({"FAULT": 0, "WG": 64}, 1.0))
    tuner.export(space, out=tmp_path / "rows.h", size=size, device="Other")
    assert ran(tmp_path, device, 600)[0] == 1200


@pytest.mark.soak
def test_on_apples_driver_a_kernel_that_cannot_be_created_is_passed_over(device, db, tmp_path):
    (tmp_path / "apple.h").write_text(APPLE)
    store(db, row_sums(), device, (300, 600), ({"FAULT": 4}, 1.0))
    tuner.export(row_sums(), out=tmp_path / "rows.h", size="any")
    assert ran(tmp_path, device, 600, before=["apple"]) == [1200, 0]


@pytest.mark.soak
def test_on_apples_driver_a_zeroed_buffer_is_zeroed(device, tmp_path):
    (tmp_path / "apple.h").write_text(APPLE)
    space = tuner.Space(
        "peek",
        source="__kernel void peek(__global int *zeros, __global int *y) { *y = *zeros + WG; }",
        params={"WG": [1]},
        dims={"n": 1},
        buffers=[
            tuner.Buffer("zeros", "scratch", ["n"], zeroed=True),
            tuner.Buffer("y", "out", ["n"]),
        ],
        launches=[tuner.Launch("peek", args=["zeros", "y"], global_size=1)],
        dtypes=["int32"],
    )
    tuner.export(space, out=tmp_path / "peek.h", device=device)
    code = """peek_state state; int y = 0;
    OK(peek_create(&state, context, device, 1)); OK(peek_run(&state, &y)); printf("%d", y);"""
    assert run_in_main(tmp_path, "c", device, ["apple", "peek"], code) == "1"


def test_two_headers_with_the_same_names_do_not_compile_together(device, db, tmp_path):
    def errors(*names):
        text = "".join(f'#include "{name}.h"\n' for name in names)
        command = [*CC, "-fsyntax-only", "-x", "c", "-"]
        return subprocess.run(
            command, input=text, cwd=tmp_path, capture_output=True, text=True
        ).stderr

    other = replace(device, id="other", name="Other", index=-1)
    for name, size, prefix in [("small", 8, None), ("large", 9, None), ("named", 9, "large")]:
        tuner.export(
            row_sums(), out=tmp_path / f"{name}.h", size=(size, 8), name=prefix, device=other
        )
    assert "another --name" in errors("small", "large")
    assert errors("small", "small") == errors("small", "named") == ""
