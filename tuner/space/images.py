"""The OpenCL image that holds a buffer's values."""

from typing import NamedTuple

import numpy as np

from tuner.errors import SignatureError
from tuner.space.fields import is_uniform, leaves
from tuner.space.plan import BufferPlan, ImagePlan

# OpenCL's names, without the `CL_`.
ORDERS = {1: "R", 2: "RG", 4: "RGBA"}
_TYPES = {
    **{"float32": "FLOAT", "float16": "HALF_FLOAT"},
    **{f"uint{bits}": f"UNSIGNED_INT{bits}" for bits in (8, 16, 32)},
    **{f"int{bits}": f"SIGNED_INT{bits}" for bits in (8, 16, 32)},
}
_NORMALIZED_TYPES = {
    **{f"uint{bits}": f"UNORM_INT{bits}" for bits in (8, 16)},
    **{f"int{bits}": f"SNORM_INT{bits}" for bits in (8, 16)},
}


class ImageFormat(NamedTuple):
    order: str
    channel_type: str
    # The width, the height, and for a 3-D image the depth.
    region: tuple[int, ...]


def image_format(image: ImagePlan, buffer: BufferPlan) -> ImageFormat:
    def refusal(remedy: str) -> SignatureError:
        return SignatureError("launch_error", f"{buffer.name} cannot be an image. {remedy}")

    lanes = [view for _, view in leaves(np.empty(1, buffer.dtype))]
    shape, channels = buffer.shape, sum(view.size for view in lanes)
    if channels == 1 and (image.has_channel_axis or len(shape) == 4):
        shape, channels = shape[:-1], shape[-1]
    if len(shape) not in (2, 3):
        raise refusal(f"Give two or three axes, and one more for channels. It has {buffer.shape}.")
    if channels not in ORDERS:
        raise refusal(f"It has {channels} channels. Give 1, 2 or 4: RGB needs a fourth.")
    types = _NORMALIZED_TYPES if image.normalized else _TYPES
    if not is_uniform(buffer.dtype) or lanes[0].dtype.name not in types:
        raise refusal(f"It is {buffer.dtype}. Give one of {', '.join(types)}.")
    return ImageFormat(ORDERS[channels], types[lanes[0].dtype.name], shape[::-1])
