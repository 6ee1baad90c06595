"""`convolution` and `separable` on colour, stacks, crops and borders. Holds on any device."""

import re

import numpy as np
import pyopencl.array
import pytest
from filters import assert_equals_scipy, check_random_filters, pixels
from headers import run_headers
from skimage import data
from support import soak_except, store

import tuner
from tuner import host
from tuner.frontends import catalog
from tuner.space.problem import Problem

PHOTO = data.astronaut()
BELL = np.float32([1, 4, 6, 4, 1]) / 16
SLOPE = np.float32([[-1, 1]])


@pytest.mark.parametrize("seed", soak_except([0, 1], 0))
@pytest.mark.parametrize("name", ["convolution", "separable"])
def test_random_configs_and_options_equal_scipy(device, queue, name, seed):
    check_random_filters(name, device, queue, seed, 6, 132)


@pytest.mark.soak
@pytest.mark.parametrize("name", ["convolution", "separable"])
def test_a_nan_does_not_spread_through_a_zero_weight(device, name):
    call, image = tuner.load(name, device=device), np.ones((40, 70), np.float32)
    image[20, 30], image[0, 0], image[30, 50], image[31, 52] = np.nan, np.nan, np.inf, -np.inf
    for along_y, along_x in [([1, 2, 1], [1, 0, -1]), ([1e-10, 1, 0], [1e-10, 1, 1])]:
        weights = np.float32(np.outer(along_y, along_x))
        filters = [weights] if name == "convolution" else [along_y, along_x]
        for cval in (0, np.nan, np.inf):
            assert_equals_scipy(call(image, *filters, cval=cval), image, weights, cval=cval)
            reference = catalog.resolve(name).reference(image, *map(np.array, filters), cval=cval)
            assert_equals_scipy(reference, image, weights, cval=cval)


@pytest.mark.soak
def test_search_on_a_photograph_then_blur_it(device):
    request = {"size": "filter=5,border=mirror", "objective": "kernel", "trials": 3}
    result = tuner.search("separable", device=device, inputs={"image": PHOTO}, **request)
    assert str(result.size) == "height=512,width=512,filter=5,channels=3,border=mirror uint8"
    assert all(trial.right for trial in result.trials), result
    assert "along_x, border='mirror')" in " ".join(str(result).split())
    blur, weights = tuner.load("separable", device=device, exact=True), np.outer(BELL, BELL)
    # OpenCV gives a filter as a column.
    for image in (PHOTO, pyopencl.array.to_device(blur.queue, PHOTO)):
        got = blur(image, BELL[:, None], BELL, border="mirror")
        assert_equals_scipy(got if image is PHOTO else got.get(), PHOTO, weights, "mirror")
    fixed = {"along_y": BELL, "along_x": BELL, "border": "mirror"}
    with tuner.load("separable", device=device).stream(
        "512x512,channels=3", "u1", **fixed
    ) as stream:
        with stream.write() as frame:
            frame[...] = PHOTO
        with stream.read() as frame:
            assert_equals_scipy(frame, PHOTO, weights, "mirror")


def test_the_result_has_the_type_that_is_asked_for(device):
    convolve = tuner.load("convolution", device=device)
    signed = convolve(PHOTO, SLOPE, out_dtype=np.int16, cval=9)
    assert signed.dtype == np.int16 and signed.min() < 0
    assert_equals_scipy(signed, PHOTO, SLOPE, cval=9)
    out = np.empty(PHOTO.shape, np.int16)
    assert_equals_scipy(convolve(PHOTO, SLOPE, out=out), PHOTO, SLOPE)


@pytest.mark.parametrize(
    ("shape", "options", "dims"),
    [
        ((5, 6, 4), {}, {"height": 5, "width": 6, "channels": 4}),
        ((5, 6, 1), {}, {"height": 5, "width": 6}),
        ((4, 6, 5), {}, {"height": 6, "width": 5, "batch": 4}),
        ((5, 6, 3), {"channel_axis": False}, {"height": 6, "width": 3, "batch": 5}),
        ((2, 7, 5, 6, 3), {}, {"height": 5, "width": 6, "channels": 3, "batch": 14}),
    ],
)
def test_which_axes_are_frames_and_channels(shape, options, dims):
    arrays = np.empty(shape), np.empty((2, 2))
    found, _, seen = catalog.resolve("convolution").arrange(*arrays, **options)
    assert (found, seen) == (
        {"channels": 1, "batch": 1, "filter": 2, "filter_width": 0, **dims},
        shape,
    )


@pytest.mark.parametrize(
    ("name", "arrays", "options", "message"),
    [
        ("convolution", (PHOTO, SLOPE), {"border": "edge"}, "Choose from constant, nearest,"),
        ("convolution", (PHOTO, SLOPE), {"mode": "wrap"}, "has no argument 'mode'"),
        ("convolution", (PHOTO, SLOPE), {"out_dtype": float}, "needs a float64 image"),
        ("convolution", (PHOTO, BELL), {}, "pass weights[None]"),
        ("convolution", (PHOTO, np.ones((3, 32), "f4")), {}, "from 1 to 31 columns"),
        ("convolution", (np.ones((2, 9, 9, 5), "f4"), SLOPE), {}, "up to 4 channels"),
        ("separable", (PHOTO, np.ones(64, "f4"), BELL), {}, "from 1 to 63 rows"),
        ("separable", (PHOTO, BELL, BELL[:0]), {}, "The filter is empty"),
        ("separable", (PHOTO, np.outer(BELL, BELL), BELL), {}, "use the space convolution"),
    ],
)
def test_a_wrong_call_is_named(device, name, arrays, options, message):
    with pytest.raises(tuner.RequestError, match=re.escape(message)):
        tuner.load(name, device=device)(*arrays, **options)


@pytest.mark.parametrize("memory", ["copy", "use_host"])
@pytest.mark.parametrize("name", soak_except(["convolution", "separable"], "separable"))
def test_a_crop_is_not_copied_on_the_host(device, monkeypatch, name, memory):
    if memory == "use_host" and device.kind != "cpu":
        pytest.skip("Only a CPU's kernels take a pitch")
    filters = [np.outer(BELL, BELL)] if name == "convolution" else [BELL, BELL]
    config = {"vec": 4, "memory_in": memory, "memory_out": memory}
    tuned, canvas = tuner.load(name, device=device, config=config), np.zeros((300, 400, 3), "u1")
    crop, out = PHOTO[7:207, 33:334], canvas[50:250, 1:302]
    dense = tuned(crop.copy(), *filters)
    copied, copy = [], host.copy
    monkeypatch.setattr(host, "copy", lambda to, source: (copied.append(to.size), copy(to, source)))
    tuned(crop, *filters, out=out)
    assert max(copied, default=0) <= 25
    assert_equals_scipy(out, crop, np.outer(BELL, BELL))
    assert canvas.sum() == out.sum()
    # The pitch of one call does not reach the next, and other views are still right.
    np.testing.assert_array_equal(tuned(crop.copy(), *filters), dense)
    np.testing.assert_array_equal(tuned(crop[::-1, :, ::-1], *filters), dense[::-1, :, ::-1])


@pytest.mark.parametrize(("border", "chunks"), [("reflect", 4), ("wrap", 1)])
def test_a_colour_crop_in_chunks(device, border, chunks):
    image = pixels(np.random.default_rng(0), (640, 500, 3), "u2")[:, 20:-21]
    config, out = (
        {"chunks": 4, "memory_in": "copy", "memory_out": "copy"},
        np.zeros((640, 512, 3), "u2"),
    )
    blur = tuner.load("separable", device=device, config=config)
    blur(image, BELL[1:], BELL, border=border, out=out[:, :459])
    assert blur.found.config["chunks"] == chunks
    assert_equals_scipy(out[:, :459], image, np.outer(BELL[1:], BELL), border)


def test_a_search_serves_other_borders_and_output_types(device, db):
    store(db, "separable", device, "2000x3000x5,channels=3", ({"tile_y": 3}, 1.0), dtype="uint8")
    size = "300x400x5,channels=3,border=wrap,out_dtype=float32"
    found = tuner.best("separable", device=device, size=size, dtype="uint8")
    assert (found.match, found.config["tile_y"]) == ("nearest_size", 3)


def test_a_header_blurs_colour_with_a_constant_value(device, tmp_path):
    request = {"dtype": "uint8", "include": {"filter": 5, "channels": 3}, "name": "blur"}
    tuner.export("separable", device="all", size="any", out=tmp_path / "blur.h", **request)
    space, image = catalog.resolve("separable"), PHOTO[:70, :91].copy()
    problem = Problem(space, space.size("70x91x5,channels=3", "uint8"), device, "call")
    arrays = {"image": image, "along_y": BELL, "along_x": BELL, "cval": 200}
    (got,) = run_headers(tmp_path, "c", problem, ["blur"], [arrays], any_size=True).values()
    assert_equals_scipy(got, image, np.outer(BELL, BELL), cval=200)
