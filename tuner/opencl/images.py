"""Image objects, and the copies between them and their buffers."""

from collections.abc import Mapping
from typing import Any

import pyopencl as cl

from tuner.errors import SignatureError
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
    buffer, place = _copy_arguments(queue, image, memory, _FLAGS.READ_ONLY)
    return cl.enqueue_copy(queue, memory[image], buffer, **place)


def store(queue: cl.CommandQueue, image: ImagePlan, memory: Objects) -> cl.Event:
    buffer, place = _copy_arguments(queue, image, memory, _FLAGS.READ_WRITE)
    return cl.enqueue_copy(queue, buffer, memory[image], **place)


def _copy_arguments(
    queue: cl.CommandQueue, image: ImagePlan, memory: Objects, access: Any
) -> tuple[cl.Buffer, dict[str, Any]]:
    """The buffer object that holds an image's values, and the other arguments of a copy."""
    buffer, shape = memory[image.name], memory[image].shape
    offset: Any = 0
    if not isinstance(buffer, cl.MemoryObjectHolder):
        # A buffer that wraps shared virtual memory uses that memory directly.
        buffer = cl.Buffer(queue.context, access | _FLAGS.USE_HOST_PTR, hostbuf=buffer.buf)
    elif offset := buffer.get_info(cl.mem_info.OFFSET):
        # PoCL 3 and 5 crash when they copy from a sub-buffer.
        buffer = buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    return buffer, {"offset": offset, "origin": (0,) * len(shape), "region": shape}
