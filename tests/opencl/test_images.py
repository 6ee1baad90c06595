"""Images of every shape, read and written, and the samplers that read them."""

import re

import numpy as np
import pyopencl as cl
import pytest
from calls import everywhere, in_python
from pyopencl import cltypes
from support import soak_except, statuses

import tuner

MIRROR = """
#pragma OPENCL EXTENSION cl_khr_3d_image_writes : enable
__kernel void mirror(__read_only IMAGE from, __write_only IMAGE to, sampler_t sampler)
{
    const int4 at = (int4)(get_global_id(0), get_global_id(1), get_global_id(2), 0);
    int4 other = at;
    other.x = get_image_width(from) - 1 - at.x;
    if (!SKIPS || at.x)
        WRITE(to, at.AXES, READ(from, sampler, other.AXES));
}
"""


def mirror(array, rank, suffix, skips=(0,), normalized=False, target=tuner.Out, **options):
    names = {"IMAGE": f"image{rank}d_t", "AXES": "xy" if rank == 2 else "xyzw"}
    names |= {"READ": f"read_image{suffix}", "WRITE": f"write_image{suffix}"}
    wrapped = (tuner.In(array), target(array))
    return tuner.define(
        source=MIRROR,
        kernel="mirror",
        args=[
            *(tuner.Image(x, normalized=normalized, **options) for x in wrapped),
            tuner.Sampler(),
        ],
        params={"SKIPS": skips, **{name: [value] for name, value in names.items()}},
        global_size=array.shape[:rank][::-1],
        reference=lambda x, *_: np.flip(x, rank - 1),
    )


def pixels(shape, dtype):
    return np.random.default_rng(0).integers(100, size=shape).astype(dtype)


CASES = [
    ((5, 7, 4), 2, "uint8", "ui", {}),
    ((3, 5, 7), 3, "float32", "f", {}),
    ((5, 7, 2), 2, "float32", "f", {}),
    ((5, 7), 2, "int16", "i", {}),
    ((5, 7, 1), 2, "uint32", "ui", {}),
    ((5, 7, 4), 2, "float16", "f", {}),
    ((5, 7, 4), 2, "uint16", "f", {"normalized": True}),
    ((3, 5, 4), 3, "int32", "i", {"channel_axis": False}),
    ((3, 5, 7, 4), 3, "int8", "i", {}),
    ((3, 5, 7, 2), 3, "uint8", "f", {"normalized": True}),
]


@pytest.mark.parametrize("case", soak_except(CASES, *CASES[:3]), ids=str)
def test_an_image_is_read_and_written_or_the_device_says_why_not(
    queue, device, strategies, tmp_path, case
):
    shape, rank, dtype, suffix, options = case
    array = pixels(shape, dtype)
    space = mirror(array, rank, suffix, **options)
    # The other cases differ only in their format, which no strategy looks at.
    strategies = strategies if case in CASES[:2] else strategies[:1]
    results = everywhere(space, queue, device, strategies, [{"arg0": array}] * 2, tmp_path)
    formats = cl.get_supported_image_formats(queue.context, 1, cl.mem_object_type.IMAGE2D)
    if shape[-1] == 2 and all(each.channel_order != cl.channel_order.RG for each in formats):
        with pytest.raises(tuner.CltuneError, match=r"no .-D format CL_RG, .* Use 1 or 4 channels"):
            next(results)
        return
    for label, _, got in results:
        np.testing.assert_array_equal(got, np.flip(array, rank - 1), label)


def test_a_vector_dtype_gives_the_channels_and_inout_keeps_unwritten_pixels(queue, device):
    array = pixels((5, 7, 4), "float32").view(cltypes.float4)[..., 0]
    space = mirror(array, 2, "f", skips=[1], target=tuner.InOut)
    expected = np.flip(array, 1).copy()
    expected[:, 0] = array[:, 0]
    for _, _, got in in_python(space, queue, device, ["copy"], [{"arg0": array, "arg1": array}]):
        np.testing.assert_array_equal(got, expected)


def test_pixels_that_an_earlier_variant_wrote_do_not_count(device):
    space = mirror(pixels((50, 70, 4), "uint8"), 2, "ui", skips=[0, 1])
    result = tuner.search(space, device=device, objective="kernel", trials=2, sampler="exhaustive")
    assert statuses(result, "SKIPS") == {0: "ok", 1: "wrong"}


SHIFT = """
__kernel void shift(__read_only image2d_t from, __write_only image2d_t to, sampler_t sampler)
{
    const int2 at = (int2)(get_global_id(0), get_global_id(1));
    const float2 size = convert_float2(get_image_dim(from));
    const float2 between = convert_float2(at) + (float2)(1, 0.5f);
    write_imagef(to, at, read_imagef(from, sampler, between / size));
}
"""


def test_images_swap_under_a_linear_repeating_sampler(queue, device, tmp_path):
    array = pixels((4, 8, 4), "float32")
    sampler = tuner.Sampler("repeat", filter="linear", normalized=True)
    args = [tuner.Image(tuner.In(array)), tuner.Image(tuner.Out(array)), sampler]
    repeating = {"repeat": tuner.Scalar("steps", 2), "swap": (0, 1)}
    space = tuner.define(source=SHIFT, kernel="shift", args=args, global_size=(8, 4), **repeating)
    rounds = [{"arg0": array, "steps": steps} for steps in (2, 3)]
    for _, given, got in everywhere(space, queue, device, ["copy"], rounds, tmp_path, "c++"):
        expected = array
        for _ in range(given["steps"]):
            expected = (expected + np.roll(expected, -1, 1)) / 2
        np.testing.assert_allclose(got, expected, atol=0.01)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "message"),
    [
        ((5, 7, 3), "uint8", {}, "It has 3 channels. Give 1, 2 or 4"),
        ((5, 7), "float64", {}, "It is float64. Give one of float32"),
        ((5, 7), "float32", {"normalized": True}, "Give one of uint8"),
        ((5, 7, 9), "float32", {}, "given a 3-D image of the shape (5, 7, 9). channel_axis="),
        (
            (5, 7),
            "float32",
            {"access": "read"},
            'the kernel writes it. Give the Image access="write"',
        ),
        (
            (5, 7),
            "float32",
            {"access": "write"},
            "arg0 is an input, so its image cannot be written",
        ),
        ((1, 2**20), "uint8", {}, "its largest has the shape"),
    ],
)
def test_what_cannot_be_an_image_is_named(queue, device, shape, dtype, options, message):
    array = pixels(shape, dtype)
    with pytest.raises(tuner.CltuneError, match=re.escape(message)):
        next(in_python(mirror(array, 2, "f", **options), queue, device, [], [{"arg0": array}]))
