"""What `convolution` and `separable` share: channels, frames, borders, types and the reference."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

import tuner
from tuner.space.built_in_geometry import BORDERS, IMAGE, steps

Array = NDArray[Any]
Dtype = np.dtype[Any]
Arranged = tuple[dict[str, int], list[Any], tuple[int, ...]]

DTYPES = ("float32", "float64", "uint8", "uint16", "int16")
OPTIONAL_DIMS: dict[str, Any] = {
    "channels": 1,
    "batch": 1,
    # 0 for a square filter.
    "filter_width": 0,
    "border": BORDERS,
    "out_dtype": ("usual", *DTYPES),
}
_MOST_CHANNELS = 4
_BAND_PIXELS = 2**17
# NumPy's name of each border.
_PADDING: list[Any] = ["constant", "edge", "symmetric", "reflect", "wrap"]
_SHAPE = (
    "((batch, height, width, channels) if channels > 1 else (batch, height, width)) if batch > 1 "
    "else (height, width, channels)"
)


def computed_in(dtype: Dtype) -> Dtype:
    """The type of the weights and the sums."""
    return np.result_type(dtype, np.float32)


def type_of_out(dtype: Dtype, out_dtype: int) -> Dtype:
    return np.dtype(DTYPES[out_dtype - 1]) if out_dtype else dtype


class Filter(tuner.Space):
    """A space whose inputs are the image, and then one filter or one for each axis."""

    def converted_dtypes(self, given: Mapping[str, Dtype]) -> Mapping[str, Dtype]:
        """Weights of any real type get the type of the sums."""
        image = given["image"]
        if image.name not in DTYPES:
            return given
        real = [name for name, dtype in given.items() if name != "image" and dtype.kind in "biuf"]
        return {**given, **dict.fromkeys(real, computed_in(image))}

    def size(
        self,
        given: Any = None,
        dtype: DTypeLike | None = None,
        arrays: Mapping[str, Array] | None = None,
        may_be_empty: bool = False,
    ) -> Any:
        """A stream has only the weights. As in a call, their shapes tell the filter's size."""
        names = [buffer.name for buffer in self.inputs[1:]]
        if self.arrange and arrays and arrays.keys() == set(names):
            shown = self.arrange(np.empty((1, 1)), *(arrays[name] for name in names))[0]
            stated = self.stated_dims(given)
            of_filter = {name: shown[name] for name in ("filter", "filter_width")}
            if all(stated.get(name, n) == n for name, n in of_filter.items()):
                return super().size({**stated, **of_filter}, dtype)
        return super().size(given, dtype, arrays, may_be_empty)


def size_limits(most_taps: int) -> dict[str, str]:
    return {
        f"the filter must have from 1 to {most_taps} rows": f"filter <= {most_taps}",
        f"the filter must have from 1 to {most_taps} columns": f"filter_width <= {most_taps}",
        f"an image has from 1 to {_MOST_CHANNELS} channels": f"channels <= {_MOST_CHANNELS}",
        "a row has at most 2^30 values": "width * channels <= 2**30",
        "sums are made in float32, so a float64 result needs a float64 image": (
            f"out_dtype != {1 + DTYPES.index('float64')} or dtype.name == 'float64'"
        ),
    }


def size_of(image: Any, rows: int, columns: int, channel_axis: bool | None) -> dict[str, int]:
    """The last of three axes has the channels if it is short. Otherwise the first has frames."""
    shape: tuple[int, ...] = image.shape
    if channel_axis is None:
        channel_axis = len(shape) > 3 or (len(shape) == 3 and shape[-1] <= _MOST_CHANNELS)
    with_channels = shape if channel_axis else (*shape, 1)
    *frames, height, width, channels = (1, 1, 1, *with_channels)
    if len(shape) < 2 + bool(channel_axis) or channels > _MOST_CHANNELS:
        raise tuner.RequestError(
            f"image has the shape {shape}. Give (height, width), with frames before that and up to "
            f"{_MOST_CHANNELS} channels after it. Without channels, pass channel_axis=False."
        )
    if not rows * columns:
        raise tuner.RequestError("The filter is empty. Give at least one weight.")
    dims = {"height": height, "width": width, "filter": rows, "channels": channels}
    return {**dims, "batch": math.prod(frames), "filter_width": 0 if columns == rows else columns}


def _filtered(band: Array, passes: Sequence[Array]) -> Array:
    """As in SciPy, a NaN or an infinity does not spread through a weight of almost zero."""
    is_finite = np.isfinite(band)
    sums = np.where(is_finite, band, 0)
    for weights in passes:
        windows = np.lib.stride_tricks.sliding_window_view(sums, weights.shape)
        sums = np.einsum("yxij,ij->yx", windows, weights.astype(float))
    if not is_finite.all():
        others, whole = np.where(is_finite, 0, band), functools.reduce(np.multiply, passes)
        with np.errstate(invalid="ignore"):
            for y, x in np.argwhere(abs(whole) > np.finfo(float).eps):
                sums += whole[y, x] * others[y : y + sums.shape[0], x : x + sums.shape[1]]
    return sums


def correlated(image: Array, passes: Sequence[Array], options: Mapping[str, Any]) -> Array:
    """Applies each filter in turn, in float64. The tolerance covers the rounding to integers."""
    height, width = image.shape[options.get("batch", 1) > 1 :][:2]
    frames = image.reshape(-1, height, width, options.get("channels", 1))
    tall, wide = (sum(weights.shape[axis] - 1 for weights in passes) for axis in (0, 1))
    border, result = options.get("border", 0), np.empty(frames.shape)
    outside: Any = {} if border else {"constant_values": -1}
    rows, columns = (
        np.pad(np.arange(length), (more - more // 2, more // 2), _PADDING[border], **outside)
        for length, more in ((height, tall), (width, wide))
    )
    step = max(_BAND_PIXELS // width, 1)

    def fill(place: tuple[int, ...]) -> None:
        frame, top, channel = place[0], place[1] * step, place[2]
        own = rows[top : top + step + tall]
        band = frames[frame, own, :, channel].take(columns, 1).astype(float, copy=False)
        band[own < 0] = band[:, columns < 0] = options.get("cval", 0)
        result[frame, top : top + step, :, channel] = _filtered(band, passes)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(fill, np.ndindex(len(frames), steps(height, step), frames.shape[3])))
    if (out := type_of_out(image.dtype, options.get("out_dtype", 0))).kind != "f":
        result.clip(np.iinfo(out).min, np.iinfo(out).max, result)
    return result.reshape(image.shape)


def rounding_bound(image: Array, passes: Sequence[Array], options: Mapping[str, Any]) -> float:
    """The worst error of sums of that many products, in any order, and of storing the result."""
    peak = max(float(image.max()), -float(image.min()))
    if not np.isfinite(peak):
        peak = float(np.abs(image[np.isfinite(image)]).max(initial=0))
    gain = math.prod(float(np.abs(weights).sum()) for weights in passes)
    largest = gain * max(peak, abs(options.get("cval", 0)))
    summing = sum(weights.size * float(np.finfo(weights.dtype).eps) for weights in passes) * largest
    out = type_of_out(image.dtype, options.get("out_dtype", 0))
    if out.kind != "f":
        return summing + 0.5
    return summing + float(np.finfo(out).eps) * largest * (out != passes[0].dtype)


def _pixels(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: Dtype, out_dtype: int
) -> Array:
    """Test data that spans the narrower one of the two types, so that few results saturate."""
    whole = [np.iinfo(each) for each in (dtype, type_of_out(dtype, out_dtype)) if each.kind != "f"]
    if not whole:
        return rng.random(shape, dtype) - 0.25
    least, most = max(each.min for each in whole), min(each.max for each in whole)
    return rng.integers(least, most, shape, np.int32, endpoint=True)


def _unit_gain(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Test weights with which a few bytes saturate at 0 or 255, but most do not."""
    weights = rng.standard_normal(shape) / math.sqrt(math.prod(shape))
    return np.asarray(weights + (rng.uniform(0.9, 1.2) - weights.sum()) / weights.size)


def weights(name: str, shape: Sequence[str], extended_shape: str | None = None) -> tuner.Buffer:
    return tuner.Buffer(
        name, "in", shape, dtype=computed_in, fill=_unit_gain, extended_shape=extended_shape
    )


def pitch(name: str, channels: int, device: Any) -> Any:
    """A GPU's kernels load aligned vectors, which a crop does not allow."""
    return tuner.Pitch(name, 2 if channels > 1 else 1) if device.kind == "cpu" else np.int64(0)


def out_pitch(channels: int, device: Any) -> Any:
    return pitch("out", channels, device)


INPUT = tuner.Buffer("image", "in", IMAGE, fill=_pixels, extended_shape=_SHAPE)
OUTPUT = tuner.Buffer("out", "out", IMAGE, dtype=type_of_out, extended_shape=_SHAPE)
CVAL = tuner.Scalar("cval", np.float64(0), test_values=[7.25], optional=True)
CVAL_ARGUMENT = "float64(cval) if dtype.name == 'float64' else float32(cval)"
# A chunk's first row would wrap to the chunk's own last one.
SPLIT = tuner.Split(
    "height", halo="filter // 2", when=f"batch == 1 and border != {BORDERS.index('wrap')}"
)
