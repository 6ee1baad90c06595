"""Image objects, and the copies between them and their buffers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyopencl as cl

from tuner.errors import SignatureError
from tuner.opencl.wraps import wrap
from tuner.space.images import ORDERS, ImageFormat, image_format
from tuner.space.plan import BufferPlan, ImagePlan, Plan

# The driver's memory objects for a plan. A key is a buffer's name or an `ImagePlan`.
Objects = Mapping[Any, Any]

_FLAGS = cl.mem_flags


def _access(image: ImagePlan) -> Any:
    return getattr(_FLAGS, image.access)


def _layout(form: ImageFormat) -> cl.ImageFormat:
    order, channel = (
        getattr(cl.channel_order, form.order),
        getattr(cl.channel_type, form.channel_type),
    )
    return cl.ImageFormat(order, channel)


def require_support(queue: cl.CommandQueue, plan: Plan) -> None:
    """Asks the device, because OpenCL guarantees only some formats, and only those of RGBA."""
    for image, buffer in plan.images.items():
        if cause := _why_unsupported(queue, image, image_format(image, buffer)):
            message = f"{buffer.name} cannot be an image on this device: {cause}."
            raise SignatureError("launch_error", message)


def _why_unsupported(queue: cl.CommandQueue, image: ImagePlan, form: ImageFormat) -> str:
    device, rank = queue.device, len(form.region)
    if not device.image_support:
        return "it has no images. Use a plain buffer"
    kind = getattr(cl.mem_object_type, f"IMAGE{rank}D")
    offered = cl.get_supported_image_formats(queue.context, _access(image), kind)
    if _layout(form) not in offered:
        counts = [str(n) for n, x in ORDERS.items() if _layout(form._replace(order=x)) in offered]
        way_out = f"Use {' or '.join(counts)} channels" if counts else "Use another type"
        return f"it has no {rank}-D format CL_{form.order}, CL_{form.channel_type}. {way_out}"
    axes = ("width", "height", "depth")[:rank]
    most = tuple(getattr(device, f"image{rank}d_max_{axis}") for axis in axes)
    if any(length > limit for length, limit in zip(form.region, most, strict=True)):
        return f"its largest has the shape {most[::-1]}. Choose a smaller size"
    return ""


class Images:
    """Creates a plan's image objects, and keeps them until a plan needs different ones."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._context = queue.context
        self._kept: dict[tuple[ImagePlan, BufferPlan], cl.Image] = {}

    def added_to(self, plan: Plan, buffers: Objects) -> Objects:
        if not plan.images:
            return buffers
        self._kept = {x: self._kept.get(x) or self._create(*x) for x in plan.images.items()}
        return {**buffers, **{image: each for (image, _), each in self._kept.items()}}

    def _create(self, image: ImagePlan, buffer: BufferPlan) -> cl.Image:
        form = image_format(image, buffer)
        return cl.create_image(self._context, _access(image), _layout(form), form.region)


def load(queue: cl.CommandQueue, image: ImagePlan, memory: Objects) -> cl.Event:
    with _pixels(queue, image, memory, writes=False) as (pixels, place):
        return cl.enqueue_copy(queue, memory[image], pixels, **place)


def store(queue: cl.CommandQueue, image: ImagePlan, memory: Objects) -> cl.Event:
    with _pixels(queue, image, memory, writes=True) as (pixels, place):
        return cl.enqueue_copy(queue, pixels, memory[image], **place)


@contextmanager
def _pixels(
    queue: cl.CommandQueue, image: ImagePlan, memory: Objects, writes: bool
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The buffer or the host array that holds an image's values, and the rest of a copy."""
    holder, shape = memory[image.name], memory[image].shape
    place = {"origin": (0,) * len(shape), "region": shape}
    if isinstance(holder, cl.MemoryObjectHolder):
        if offset := holder.get_info(cl.mem_info.OFFSET):
            # PoCL 3 and 5 crash when they copy from a sub-buffer.
            holder = holder.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
        yield holder, {**place, "offset": offset}
        return
    array = np.asarray(holder.buf)
    if isinstance(holder, cl.SVM):
        # Under `svm_system` it is the host's own memory.
        yield array, {**place, "is_blocking": False}
    elif wrapped := wrap(queue.context, _FLAGS.READ_WRITE if writes else _FLAGS.READ_ONLY, array):
        # A buffer that wraps shared virtual memory uses that memory directly.
        yield wrapped.buffer, {**place, "offset": 0}
    else:
        with holder.map(queue, flags=cl.map_flags.WRITE if writes else cl.map_flags.READ):
            yield array, {**place, "is_blocking": True}
