"""A header's float16 products on a device that claims to have NVIDIA's matrix units."""

import subprocess

import numpy as np
import pytest
from headers import compiled
from matrix_units import READERS, STAND_IN

import tuner
from tuner.codegen import c_text

pytestmark = pytest.mark.soak

# Rows need no padding, then those of a and those of b do, and last k is too long for one sum.
SIZES = [(256, 256, 512), (512, 512, 515), (512, 515, 512), (72, 64, 8200)]

PRETENDING = """
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The first device, which claims to be an NVIDIA GPU with the compute capability 9.0. */
static cl_int ask(cl_device_id device, cl_uint name, size_t room, void *to, size_t *length)
{
    if (name == CL_DEVICE_TYPE)
        return *(cl_device_type *)to = CL_DEVICE_TYPE_GPU, CL_SUCCESS;
    if (name == 0x4000)
        return *(cl_uint *)to = 9, CL_SUCCESS;
    if (name == CL_DEVICE_EXTENSIONS && to)
        return strcpy((char *)to, "cl_nv_device_attribute_query"), CL_SUCCESS;
    return clGetDeviceInfo(device, name, room, to, length);
}

/* Puts another text in the place of NVIDIA's piece of a source, unless that text is empty. */
static cl_program
create(cl_context context, cl_uint count, const char **text, const size_t *none, cl_int *error)
{
    const char *start = strstr(*text, "#define ADDRESS"), *instead = %s;
    if (!start || !*instead)
        return clCreateProgramWithSource(context, count, text, none, error);
    const char *parts[] = {*text, instead, strstr(start, "// Starts to copy a tile of a")};
    const size_t lengths[] = {(size_t)(start - *text), 0, 0};
    return clCreateProgramWithSource(context, 3, parts, lengths, error);
}
#define clGetDeviceInfo ask
#define clCreateProgramWithSource create
#include "gemm.h"

/* Takes m, n and k. It reads a and b, writes their product, and reports its choice. */
int main(int count, char **words)
{
    static cl_half operands[1 << 22], out[1 << 19];
    const int m = atoi(words[count - 3]), n = atoi(words[count - 2]), k = atoi(words[count - 1]);
    cl_platform_id platform;
    cl_device_id device;
    gemm_state state;
    cltune_choice choice;
    clGetPlatformIDs(1, &platform, NULL);
    clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL);
    if (!fread(operands, 2, (m + n) * k, stdin) || gemm_create(&state, NULL, device, m, n, k))
        return 1;
    if (gemm_prepare(&state, CLTUNE_RUN, &choice))
        return 1;
    if (gemm_run(&state, operands, operands + m * k, out))
        return 1;
    fwrite(out, 2, m * n, stdout);
    fprintf(stderr, "Chose %%s\\n%%s", choice.config, gemm_build_log(&state));
    return gemm_release(&state);
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, device):
    if device.compute_capability:
        pytest.skip("This driver takes PTX")
    folder = tmp_path_factory.mktemp("header")
    request = {"device": "all", "size": "any", "include": {"k": sorted({k for *_, k in SIZES})}}
    tuner.export("gemm", out=folder / "gemm.h", dtype="float16", db=folder / "none.db", **request)
    return folder


def program_with(folder, instructions):
    return compiled(folder, "c", PRETENDING % c_text.string(instructions))


def multiply(program, m, n, k):
    """Requires the right product, and returns the config and the build log."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(-2, 3, (m, k)), rng.integers(-2, 3, (k, n))
    operands = np.append(a, b).astype("f2").tobytes()
    command = [program, *map(str, (m, n, k))]
    done = subprocess.run(command, input=operands, capture_output=True, check=True)
    np.testing.assert_array_equal(np.frombuffer(done.stdout, "f2").reshape(m, n), a @ b)
    return done.stderr.decode().split("Chose ")[1].split("\n", 1)


def test_the_matrix_family_pads_and_splits_as_the_size_needs(folder):
    program = program_with(folder, READERS["float16"] + STAND_IN)
    for size in SIZES:
        config, _ = multiply(program, *size)
        assert "family=wgmma" in config, size


@pytest.mark.parametrize(
    "instructions",
    ["", READERS["float16"] + STAND_IN.replace("+= AT", "-= AT")],
    ids=["do not build", "are wrong"],
)
def test_a_header_does_without_instructions_that_fail(folder, instructions):
    config, log = multiply(program_with(folder, instructions), *SIZES[0])
    assert "family=blocked" in config and "local_tiles=none" not in config
    assert "family=wgmma" in log
