"""Headers for any size and any device: their calls, their errors, and how they are asked for."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from headers import RESIDENT, compiled, names_of, run_headers, run_in_main
from operations import is_right, problem_of, random_inputs
from support import DATA, ROOT, cltune, doubling, soak_except, store

import tuner
from tuner.frontends import catalog

# y = a * x + sum(x), in two launches with a scratch buffer between them.
SOURCE = """
#if FAULT == 1
#error This variant does not build.
#endif
__kernel void total(__global const float *x, __global float *sum, int n)
{
    float own = 0;
    for (int i = 0; i < n; i++)
        own += x[i];
    *sum = own;
}

#if FAULT == 2
__attribute__((reqd_work_group_size(3, 1, 1)))
#endif
__kernel void scale(__global const float *x, __global const float *sum, __global float *y,
                    float a, int n)
{
    const int i = get_global_id(0);
    if (i < (FAULT == 3 ? n / 64 * 64 : n))
        y[i] = a * x[i] + *sum;
}
"""


def shifting(**changes):
    arguments = {
        "source": SOURCE,
        "params": {"WG": [16, 64, 2**20], "FAULT": [0, 1, 2, 3]},
        "dims": {"n": 1024},
        "buffers": [
            tuner.Buffer("x", "in", "n"),
            tuner.Buffer("sum", "scratch", [1]),
            tuner.Buffer("y", "out", "n"),
        ],
        "scalars": [tuner.Scalar("a", np.float32(3))],
        "launches": [
            tuner.Launch("total", args=["x", "sum", "n"], global_size=1),
            tuner.Launch(
                "scale", args=["x", "sum", "y", "a", "n"], global_size="n", local_size="WG"
            ),
        ],
        "size_limits": {"n must not be 13": "n != 13"},
        "reference": lambda x, a: a * x + x.sum(),
        "any_size": True,
    }
    return tuner.Space("shift", **arguments | changes)


def export(space, folder, **request):
    return tuner.export(space, out=folder / f"{space.name}.h", **{"size": "any", **request})


ONES = """
shift_state state;
float x[100], y[100];
for (int i = 0; i < 100; i++)
    x[i] = 1;
OK(shift_create(&state, context, device, 100));
"""


@pytest.mark.parametrize("language", soak_except(["asan", "c++"], "c++"))
def test_sizes_and_several_source_files(device, tmp_path, language):
    export(shifting(), tmp_path)
    (tmp_path / "other.c").write_text(
        '#include "shift.h"\ncl_int elsewhere(shift_state *state, float *x, float *y, int n)\n'
        "{ return shift_resize(state, n) || shift_run(state, x, y, 5); }\n"
    )
    code = """
    cl_int elsewhere(shift_state *, float *, float *, int);
    const long long invalid[] = {0, -1, 13, (1 << 30) + 1, 1LL << 62};
    for (int i = 0; i < 5; i++)
        RETURNS(CL_INVALID_VALUE, shift_resize(&state, invalid[i]));
    OK(shift_run(&state, x, y, 2));
    printf("%g ", y[99]);
    OK(elsewhere(&state, x, y, 7));
    printf("%g %g", y[6], y[7]);
    RETURNS(CL_MEM_COPY_OVERLAP, shift_run(&state, x, x + 6, 2));
    RETURNS(CL_INVALID_VALUE, shift_run(&state, x, NULL, 2));
    OK(shift_release(&state));
    RETURNS(CL_INVALID_VALUE, shift_run(&state, x, y, 2));
    RETURNS(CL_INVALID_VALUE, shift_resize(&state, 5));
    RETURNS(CL_INVALID_VALUE, shift_create(&state, NULL, device, 13));
    RETURNS(CL_INVALID_DEVICE, shift_create(&state, NULL, NULL, 5));
    /* On PoCL, each object holds the context, as our queue does. Its threads free events late. */
    cl_uint holders = 3;
    for (const time_t start = time(NULL); holders > 2 && time(NULL) < start + 10;)
        OK(clGetContextInfo(context, CL_CONTEXT_REFERENCE_COUNT, sizeof holders, &holders, NULL));
    REQUIRE(holders <= 2);
    """
    if language == "asan" and device.kind != "cpu":
        pytest.skip("A GPU's driver needs the address space that the sanitizer takes")
    printed = run_in_main(tmp_path, language, device, ["shift"], ONES + code, "other.c", leaks=True)
    assert printed == "102 12 102"


def test_a_size_that_would_overflow(device, tmp_path):
    buffers = [tuner.Buffer("x", "in", ["n", "n", "n"]), *shifting().buffers[1:]]
    export(shifting(buffers=buffers, dims={"n": 8}), tmp_path)
    code = """
    RETURNS(CL_INVALID_BUFFER_SIZE, shift_resize(&state, 1 << 30));
    RETURNS(CL_INVALID_BUFFER_SIZE, shift_resize(&state, 1 << 21));
    RETURNS(CL_INVALID_BUFFER_SIZE, shift_resize(&state, 1 << 15));
    OK(shift_resize(&state, 4));
    OK(shift_run(&state, x, y, 2));
    printf("%g", y[3]);
    """
    assert run_in_main(tmp_path, "c", device, ["shift"], ONES + code) == "6"


def test_a_size_that_the_baseline_does_not_fit(device, tmp_path):
    space = shifting(params={"WG": [16, 4, 1], "FAULT": [0]}, constraints=["n % WG == 0"])
    export(space, tmp_path)
    code = """
    cltune_choice choice;
    for (int n = 96; n <= 100; n += 2) {
        OK(shift_resize(&state, n));
        OK(shift_run(&state, x, y, 1));
        OK(shift_prepare(&state, CLTUNE_ENQUEUE, &choice));
        printf("%s;", choice.config);
    }
    """
    printed = run_in_main(tmp_path, "c", device, ["shift"], ONES + code)
    assert printed == "WG=16 FAULT=0;WG=1 FAULT=0;WG=4 FAULT=0;"


def test_a_scalar_that_overflows_an_argument(device, tmp_path):
    first = tuner.Launch("total", args=["x", "sum", "int32(n * int(a) // 2)"], global_size=1)
    second = tuner.Launch("scale", args=["x", "sum", "y", "a", "n"], global_size="n")
    export(shifting(launches=[first, second]), tmp_path)
    code = """
    RETURNS(CL_INVALID_VALUE, shift_run(&state, x, y, 1e9f));
    RETURNS(CL_INVALID_VALUE, shift_run(&state, x, y, 1e18f));
    OK(shift_run(&state, x, y, 1));
    printf("%g", y[3]);
    """
    assert run_in_main(tmp_path, "c", device, ["shift"], ONES + code) == "51"


def test_enqueue_waits_for_events_and_not_for_the_queue(device, tmp_path):
    export(shifting(), tmp_path)
    code = """
    cl_int status;
    cl_mem first = clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, sizeof x, x, NULL);
    cl_mem second = clCreateBuffer(context, 0, sizeof x, NULL, NULL);
    cl_mem third = clCreateBuffer(context, 0, sizeof x, NULL, NULL);
    cl_command_queue other = clCreateCommandQueue(
        context, device, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, &status);
    OK(status);
    cl_event gate = clCreateUserEvent(context, NULL), one, two;
    OK(shift_enqueue(&state, other, first, second, 2, 1, &gate, &one));
    OK(shift_enqueue(&state, queue, second, third, 1, 1, &one, &two));
    OK(clFlush(queue));
    OK(clGetEventInfo(two, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof status, &status, NULL));
    REQUIRE(status > CL_RUNNING);
    OK(clSetUserEventStatus(gate, CL_COMPLETE));
    OK(clEnqueueReadBuffer(other, third, CL_TRUE, 0, sizeof y, y, 1, &two, NULL));
    printf("%g", y[99]);

    const cl_buffer_region region = {0, sizeof x};
    cl_mem part = clCreateSubBuffer(first, 0, CL_BUFFER_CREATE_TYPE_REGION, &region, NULL);
    RETURNS(CL_MEM_COPY_OVERLAP, shift_enqueue(&state, queue, first, part, 1, 0, NULL, NULL));
    RETURNS(CL_INVALID_MEM_OBJECT, shift_enqueue(&state, queue, first, NULL, 1, 0, NULL, NULL));
    RETURNS(CL_INVALID_EVENT_WAIT_LIST, shift_enqueue(&state, queue, first, third, 1, 1, 0, 0));
    OK(shift_resize(&state, 101));
    RETURNS(CL_INVALID_BUFFER_SIZE, shift_enqueue(&state, queue, first, third, 1, 0, NULL, NULL));
    OK(shift_release(&state));
    """
    assert run_in_main(tmp_path, "c", device, ["shift"], ONES + code) == str(102 + 100 * 102)


def test_a_header_for_one_size_logs_why_it_runs_the_baseline(device, db, tmp_path):
    space, absent = shifting(), replace(device, id="other", name="Other")
    store(db, space, absent, 100, ({"FAULT": 1}, 1.0))
    tuner.export(space, device="Other", size=100, out=tmp_path / "shift.h")
    code = """
    OK(shift_run(&state, x, y, 2));
    printf("%g|%s", y[0], shift_build_log(&state));
    """
    first, log = run_in_main(tmp_path, "c", device, ["shift"], ONES + code).split("|", 1)
    assert first == "102" and "This variant does not build" in log


def test_the_next_config_is_taken_after_a_failed_build_or_launch(device, db, tmp_path):
    space = shifting()
    absent = replace(
        device, id="other", name="Other", max_group_size=2**20, max_group_shape=(2**20,) * 3
    )
    store(db, space, absent, 100, ({"WG": 2**20}, 1.0), ({"FAULT": 1}, 2.0), ({"FAULT": 2}, 3.0))
    store(db, space, absent, 900, ({"WG": 64}, 1.0))
    export(space, tmp_path, device="all")
    code = """
    cltune_choice choice;
    REQUIRE(!*shift_build_log(&state));
    OK(shift_run(&state, x, y, 2));
    OK(shift_prepare(&state, CLTUNE_RUN, &choice));
    REQUIRE(strstr(choice.source, "#define FAULT 0"));
    printf("%g|%s|%s|%s|", y[0], choice.config, choice.match, choice.tuned_on);
    puts(shift_build_log(&state));
    """
    *facts, log = run_in_main(tmp_path, "c", device, ["shift"], ONES + code).split("|")
    config = "WG=64 FAULT=0 memory_in=copy memory_out=copy"
    assert facts == ["102", config, "same_architecture", f"Other, {device.driver}"]
    assert "This variant does not build" in log
    assert "failed build of WG=16 FAULT=1" in log
    assert "refused to launch WG=16 FAULT=2" in log


def test_a_winner_that_is_wrong_at_ragged_sizes_is_left_out(device, db, tmp_path):
    space = shifting()
    store(db, space, device, 1024, ({"FAULT": 3}, 1.0), ({"WG": 64}, 2.0))
    with pytest.warns(RuntimeWarning, match="Left out of the header.*FAULT=3"):
        export(space, tmp_path, device=device)
    code = 'OK(shift_run(&state, x, y, 2)); printf("%g", y[99]);'
    assert run_in_main(tmp_path, "c", device, ["shift"], ONES + code) == "102"


TEMPLATE = """
__kernel void fill(__global ${"double" if dtype == "float64" else "float"} *y, int n)
{
    if (get_global_id(0) < n)
        y[get_global_id(0)] = ${taps} + ${"0.5" if n % 2 else "0"};
}
"""


def filling(**changes):
    arguments = {
        "template": TEMPLATE,
        "params": {"WG": [16]},
        "dims": {"n": 8, "taps": 3},
        "dtypes": ["float32", "float64"],
        "buffers": [tuner.Buffer("y", "out", "n")],
        "launches": [tuner.Launch("fill", args=["y", "n"], global_size="n", local_size="WG")],
        "any_size": True,
    }
    return tuner.Space("fill", **arguments | changes)


def test_a_dimension_and_a_type_that_shape_the_source(device, tmp_path):
    with pytest.raises(tuner.RequestError, match=r"needs the value of taps.*--include taps="):
        export(filling(), tmp_path)
    exported = export(filling(), tmp_path, include={"taps": "2,4..5"}, dtype="float32, float64")
    assert "Each value of taps needs its own kernel source" in " ".join(exported.notes)
    code = """
    fill_float32_state narrow;
    fill_float64_state wide;
    float y[9];
    double z[9];
    RETURNS(CL_INVALID_VALUE, fill_float32_create(&narrow, context, device, 9, 3));
    OK(fill_float32_create(&narrow, context, device, 9, 5));
    OK(fill_float64_create(&wide, context, device, 8, 2));
    OK(fill_float32_run(&narrow, y));
    OK(fill_float64_run(&wide, z));
    printf("%g %g", y[8], z[7]);
    """
    assert run_in_main(tmp_path, "c", device, ["fill"], code) == "5.5 2"


@pytest.mark.parametrize(
    ("space", "request_", "message"),
    [
        (filling(any_size=False), {}, "any_size=True"),
        (filling(), {"include": {"tap": 3}}, "Unknown dimension"),
        (filling(), {"include": {"taps": "3;5"}}, "Write it as 3,5,7"),
        (filling(), {"include": {"taps": "1..999999999"}}, "at most 64"),
        (filling(), {"include": {"taps": 0}}, "out of range"),
        (filling(), {"include": {"taps": 3}, "size": 8}, "--size any"),
        (filling(), {"size": "n=any,taps=3"}, "--include NAME=LIST"),
        (filling(), {"format": "cl"}, "one size"),
        (filling(), {"exact": True}, "one size"),
        (filling(), {"device": "no such"}, "No device matches"),
        (filling(constraints=[lambda n: len(str(n)) < 9]), {}, "constraint 1 needs the value of n"),
        (filling(constraints=[lambda device: device.name]), {}, "cannot be written in C"),
        (catalog.resolve("convolution"), {"include": {"filter": 40}}, "from 1 to 31 rows"),
    ],
)
def test_a_wrong_request_is_named(space, request_, message, tmp_path):
    with pytest.raises(tuner.RequestError, match=message):
        export(space, tmp_path, **request_)
    assert not [*tmp_path.glob("*.h")]


def test_one_size_takes_a_function_that_c_cannot_compute(device, tmp_path):
    def grid(n):
        return n if isinstance(n, int) and len(str(n)) else 1

    launch = tuner.Launch("fill", args=["y", "n"], global_size=grid)
    changes = {"template": TEMPLATE.replace("n % 2", "0"), "dims": {"n": 2**19 + 3, "taps": 3}}
    space = filling(launches=[launch], split=tuner.Split("n"), **changes)
    export(space, tmp_path, size=None, device=device, config={"chunks": 4, "memory_out": "copy"})
    (got,) = run_headers(tmp_path, "c", problem_of(space, device, None), ["fill"], [{}]).values()
    assert (got == 3).all()


SIZES = {
    "add": [(700, 413), (1, 1)],
    "convolution": [(500, 333, 5), (3, 2, 7)],
    "histogram": [(1100, 1001), (5, 3)],
    "reduction": [(900, 401), (2, 1)],
    "transpose": [(333, 70), (3, 1001), (130, 5)],
}


@pytest.mark.parametrize("name", soak_except(SIZES, "histogram"))
def test_a_built_in_space_in_chunks_and_resident(device, db, tmp_path, name):
    problem = problem_of(name, device, SIZES[name][0])
    store(
        db,
        name,
        device,
        SIZES[name][0],
        ({**problem.default, "chunks": 4, "memory_in": "pinned"}, 1.0),
    )
    request = {"size": "any", "include": {"filter": [5, 7]} if name == "convolution" else {}}
    for prefix in ("host", RESIDENT):
        tuner.export(name, name=prefix, device=device, out=tmp_path / f"{prefix}.h", **request)
    for size in SIZES[name]:
        problem = problem_of(name, device, size)
        inputs = random_inputs(problem.buffers, np.random.default_rng(0))
        for out in run_headers(tmp_path, "c", problem, ["host", RESIDENT], [inputs], True).values():
            assert is_right(name, out, *inputs.values()), size


def test_any_value_of_an_optional_dimension_includes_its_default(device, tmp_path):
    export(catalog.resolve("reduction"), tmp_path, include={"axis": "any", "batch": "any"})
    code = """
    reduction_state state;
    float a[12] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}, out[6];
    OK(reduction_create(&state, context, device, 4, 3));
    OK(reduction_run(&state, a, out));
    printf("%g ", out[0]);
    RETURNS(CL_INVALID_VALUE, reduction_resize_all(&state, 2, 3, 1, 2));
    OK(reduction_resize_all(&state, 2, 3, 0, 2));
    OK(reduction_run(&state, a, out));
    printf("%g ", out[5]);
    OK(reduction_resize(&state, 2, 3));
    OK(reduction_run(&state, a, out));
    printf("%g", out[0]);
    """
    assert run_in_main(tmp_path, "c", device, ["reduction"], code) == "78 21 21"
    header = (tmp_path / "reduction.h").read_text()
    assert "like create, it sets axis=-1, batch=1" in header and "axis=-1 gives a single" in header


@pytest.mark.soak
def test_gemm_and_convolution_from_the_starter_results(device, tmp_path, monkeypatch):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    for name in ("gemm", "convolution"):
        out = tmp_path / f"{name}.h"
        cltune("export", "--space", name, "--device", "all", "--size", "any", "--out", out)
    language = "asan" if device.kind == "cpu" else "c"
    program = compiled(tmp_path, language, (DATA / "any_size.c").read_text(), optimized=False)
    words = [program, *map(str, [*names_of(device), 12, 1, 3, 5, 7, 15, 21])]
    environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}
    assert len(subprocess.check_output(words, env=environment).splitlines()) == 25


def test_a_header_needs_none_of_pyopencls_files(device, db, tmp_path):
    source = """
    #include <pyopencl-complex.h>
    __kernel void twice(__global float *y, __global const float *x, int n)
    {
        const int i = get_global_id(0);
        if (i < n)
            y[i] = cfloat_mul(cfloat_new(x[i], x[i]), cfloat_new(1, 1)).imag;
    }
    """
    space = tuner.define(**doubling(name="complex", source=source))
    tuner.export(space, device=device, out=tmp_path / "complex.h")
    x, problem = np.arange(1000, dtype=np.float32), problem_of(space, device, None)
    (out,) = run_headers(tmp_path, "c", problem, ["complex"], [{"arg1": x}]).values()
    np.testing.assert_array_equal(out, 2 * x)
    assert "#include" not in tuner.export(space, device=device, format="cl").text


@pytest.mark.soak
@pytest.mark.skipif(not shutil.which("cmake"), reason="CMake is not installed")
def test_the_cmake_example(tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "CXXFLAGS": "-Wall -Wextra -pedantic -Werror"}
    for words in (["-S", ROOT / "examples" / "cmake", "-B", tmp_path], ["--build", tmp_path]):
        subprocess.run(["cmake", *words], env=environment, check=True)
    assert subprocess.check_output([tmp_path / "layers", "37"], text=True).endswith("last is 4.\n")
