"""Image objects, which a launch reads in place of a buffer."""

from collections.abc import Mapping
from typing import Any

import pyopencl as cl

from tuner.errors import SignatureError
from tuner.space.plan import BufferPlan, Plan

# The driver's objects for a plan: by a buffer's name, and by `Image`.
Objects = Mapping[Any, Any]

CHANNEL_TYPES = {"float32": "FLOAT", "uint8": "UNSIGNED_INT8", "uint16": "UNSIGNED_INT16"}


class Images:
    """Keeps the images of the last plan that had any, for one queue."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._context = queue.context
        self._kept: dict[BufferPlan, cl.Image] = {}

    def beside(self, plan: Plan, buffers: Objects) -> Objects:
        if not plan.images:
            return buffers
        self._kept = {b: self._kept.get(b) or self._create(b) for b in plan.images.values()}
        return {**buffers, **{image: self._kept[buffer] for image, buffer in plan.images.items()}}

    def _create(self, buffer: BufferPlan) -> cl.Image:
        if len(buffer.shape) != 2 or buffer.dtype.name not in CHANNEL_TYPES:
            raise SignatureError(
                "launch_error",
                f"{buffer.name} cannot be an image. Give two axes of {', '.join(CHANNEL_TYPES)}.",
            )
        channel = getattr(cl.channel_type, CHANNEL_TYPES[buffer.dtype.name])
        layout = cl.ImageFormat(cl.channel_order.R, channel)
        return cl.create_image(self._context, cl.mem_flags.READ_ONLY, layout, buffer.shape[::-1])


def fill(queue: cl.CommandQueue, image: Any, source: Any) -> cl.Event:
    offset: Any = 0
    if not isinstance(source, cl.MemoryObjectHolder):
        # A buffer over shared virtual memory is that memory.
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
        source = cl.Buffer(queue.context, flags, hostbuf=source.buf)
    elif offset := source.get_info(cl.mem_info.OFFSET):
        # PoCL 3 and 5 crash when they copy from a sub-buffer.
        source = source.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    copy: Any = cl.enqueue_copy
    event: cl.Event = copy(queue, image, source, offset=offset, origin=(0, 0), region=image.shape)
    return event
