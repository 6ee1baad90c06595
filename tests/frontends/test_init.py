"""`init` on kernels as people write them. Each guess must tune as it is."""

import re
import tomllib

import pytest
from support import cltune

import tuner

TILED = r"""
/* __kernel void commented(int x) { UNUSED_MACRO } */
#include "types.h"
#ifndef PAD
#define PAD 1
#endif
#define AT(row, column) ((row) * width + \
                         (column))
enum { FIRST, SECOND = 4 };
inline real twice(real v) { return v * FACTOR; }

__kernel __attribute__((reqd_work_group_size(block_x, block_y, 1)))
void tiled(const unsigned int width, const size_type height, __global const real *restrict in,
           global real4 *out, __global uint *hits, __local real *room, const Params lambda,
           __constant uchar *mask)
{
    __local real tile[block_y][block_x + PAD];
    const int x = get_global_id(0), y = get_global_id(1), *none = 0;
    real sum = FLT_EPSILON, scale = M_PI_F;
    if (x >= width || y >= height)
        goto end;
#if METHOD == 2 || defined(DEBUG)
    sum = lambda.offset.y;
#elif METHOD == 3
    sum += lambda.offset.y - FLT_EPSILON;
#endif
#ifdef FAST
    sum = 0;
#endif
    #pragma unroll UNROLL
    for (int i = FIRST, last = SECOND; i < last; i++)
        sum += twice(in[AT(y, x)]) * scale * lambda.count;
    out[AT(y, x)] = (real4)(sum, mask[AT(y, x)], 0, 1);
    hits[AT(y, x)]++;
end:;
}
"""
TYPES = """
typedef float real;
#define real4 float4
#define size_type unsigned long
typedef struct params { char count; float2 offset; int spare[2]; } Params;
"""
PICTURE = """
kernel void other(global int *a) { a[0] = 1; }
kernel void invert(read_only image2d_t src, write_only image2d_t dst, sampler_t s)
{
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    write_imageui(dst, at, 255 - read_imageui(src, s, at));
}
"""


def started(folder, source, device, **options):
    (folder / "types.h").write_text(TYPES)
    (folder / "k.cl").write_text(source, "utf-8-sig", newline="\r\n")
    path = tuner.init(folder / "k.cl", **options)
    size = {"width": 64, "height": 48}
    result = tuner.search(path, device=device, size=size, objective="kernel", trials=1)
    assert result.best.right
    return tomllib.loads(path.read_text())


def test_types_roles_sizes_and_macros_are_read_from_the_source(device, tmp_path):
    guess = started(tmp_path, TILED, device)
    room = {"local": "4 * block_x * block_y"}
    assert guess["args"] == [
        "width",
        "uint64(height)",
        "in_",
        "out",
        "hits",
        room,
        "lambda_",
        "mask",
    ]
    assert (guess["global_size"], guess["local_size"]) == (
        ["width", "height"],
        ["block_x", "block_y"],
    )
    assert guess["params"].keys() == {"block_x", "block_y", "PAD", "FACTOR", "METHOD", "UNROLL"}
    assert (guess["params"]["PAD"][0], guess["params"]["METHOD"]) == (1, [2, 3])
    assert {name: tuple(table.values()) for name, table in guess["buffers"].items()} == {
        "in_": ("in", "float32", ["height", "width"]),
        "out": ("out", "float32", ["height", "width", 4]),
        "hits": ("inout", "uint32", ["height", "width"]),
        "mask": ("in", "uint8", ["height", "width"]),
    }
    fields = {"count": "int8", "offset": "float32x2", "spare": "int32[2]"}
    assert guess["structs"] == {"Params": fields}
    assert "whether these are defined: DEBUG, FAST." in (tmp_path / "k.toml").read_text()


def test_images_and_a_file_in_another_folder(device, tmp_path):
    (tmp_path / "spaces").mkdir()
    guess = started(tmp_path, PICTURE, device, kernel="invert", out=tmp_path / "spaces" / "a.toml")
    assert guess["source"] == "../k.cl"
    assert guess["args"][1] == {"image": "dst", "access": "write"}
    assert guess["buffers"]["src"] == {
        "role": "in",
        "dtype": "uint8",
        "shape": ["height", "width", 4],
    }


@pytest.mark.parametrize(
    ("source", "kernel", "message"),
    [
        (PICTURE, "other,inverse", "has no kernel 'inverse'"),
        ("__global__ void cuda(float *x) {}", None, "has no `__kernel void NAME(...)`"),
        ("// A kernel is to come.", None, "has no `__kernel void NAME(...)`"),
        (PICTURE, "invert", "k.toml exists already"),
    ],
    ids=["unknown", "cuda", "none", "exists"],
)
def test_a_wrong_request_is_named_and_no_file_is_lost(tmp_path, source, kernel, message):
    (tmp_path / "k.cl").write_text(source)
    (tmp_path / "k.toml").write_text("mine")
    with pytest.raises(tuner.RequestError, match=re.escape(message)):
        tuner.init(tmp_path / "k.cl", kernel=kernel)
    assert (tmp_path / "k.toml").read_text() == "mine"


def test_the_command_suggests_a_kernel_or_writes_the_file(tmp_path):
    (path := tmp_path / "k.cl").write_text(PICTURE)
    assert "Did you mean 'invert'?" in cltune("init", path, "--kernel", "inverse", status=2).stderr
    cltune("init", path, "--kernel", "invert")
    assert tomllib.loads(path.with_suffix(".toml").read_text())["kernel"] == "invert"


HIDDEN = """
#define KERNEL(name) __kernel void name##_all
#if defined(cl_khr_fp64) && !defined(SINGLE)
typedef double real;
#else
typedef float real;
#endif
#if 0
__kernel void old(__global int *a) { a[0] = OLD; }
#endif
#ifndef SPARE
#error Define SPARE.
#endif
typedef __global const real *input;
typedef __global real *output;
#if METHOD == 2
#define SCALE(v) v * SECOND
#elif METHOD == 3
#define SCALE(v) v * THIRD
#endif
KERNEL(scale)(input a, output b, int width, int height)
{
    int x = get_global_id(0), y = get_global_id(1);
    if (x < width && y < height)
        *(b + y * width + x) = SCALE(a[y * width + x]) + 0 * SPARE;
}
"""


@pytest.mark.parametrize(("options", "dtype"), [("", "float64"), ("-DSINGLE", "float32")])
def test_the_source_is_read_as_the_compiler_reads_it(device, tmp_path, options, dtype):
    guess = started(tmp_path, HIDDEN, device, options=options)
    assert guess["kernel"] == "scale_all" and guess.get("options", []) == options.split()
    assert guess["params"].keys() == {"SPARE", "METHOD", "SECOND", "THIRD"}
    roles = {name: (table["role"], table["dtype"]) for name, table in guess["buffers"].items()}
    assert roles == {"a": ("in", dtype), "b": ("out", dtype)}


def test_a_trace_with_a_value_for_each_step_makes_their_count_a_dimension(tmp_path):
    (tmp_path / "wave.cl").write_text("""
        kernel void heat(global float *u, int n, int step)
        { int i = get_global_id(0); if (i < n) u[i] += step % 3; }
        kernel void probe(global const float *u, global float *trace, int n, int step)
        { if (get_global_id(0) == 0) trace[step] = u[n / 2]; }""")
    cltune("init", tmp_path / "wave.cl")
    text = (tmp_path / "wave.toml").read_text()
    written = tomllib.loads(text)
    assert [launch["args"][-1] for launch in written["launches"]] == ["iteration"] * 2
    assert text.count('By its name, step gets "iteration"') == 2
    assert written["dims"].keys() == {"n", "steps"}
    assert written["buffers"]["trace"] == {"role": "inout", "dtype": "float32", "shape": ["steps"]}
