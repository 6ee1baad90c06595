"""Verifies the kernels that take a `Pitch`, on crops of larger arrays."""

from dataclasses import replace

import numpy as np

from tuner.errors import MismatchError, VariantError
from tuner.measure.data import Dataset
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.space.plan import Array, BufferPlan, Plan

# The rows above and below a crop, and the byte that fills all that is around it.
_MARGIN, _FILL = 4, 0x7B


def verify_on_crops(runner: Runner, program: Program, plan: Plan, dataset: Dataset) -> None:
    """Raises unless the outputs are right, and all that is around them is unchanged."""
    inputs, criterion = dataset.open_inputs(), dataset.criterion()
    arrays, frames = {}, {}
    for number, buffer in enumerate(dataset.buffers):
        values = np.empty(buffer.shape, buffer.dtype)
        if buffer.is_input:
            values[...] = inputs[buffer.name]
        else:
            criterion.poison(buffer.name, values)
        arrays[buffer.name] = values
        if row_bytes := plan.pitched_rows.get(buffer.name):
            # Each has another pitch, because a kernel may mix them up.
            frame, rows = _framed(buffer, row_bytes, gap=3 + 2 * number)
            frames[buffer.name] = frame, rows
            crop = rows.view(buffer.dtype).reshape(buffer.shape)
            crop[...] = values
            arrays[buffer.name] = crop
    in_place = replace(plan, memory_in="use_host", memory_out="use_host", overlap=None)
    runner.call(program, in_place, arrays, keep=False)

    compared = (b.name for b in dataset.buffers if b.is_output and criterion.covers(b.name))
    if error := criterion.error({name: arrays[name].copy() for name in compared}):
        raise MismatchError("wrong", error)
    for name, (frame, rows) in frames.items():
        rows[...] = _FILL
        if (frame != _FILL).any():
            raise VariantError("wrong", f"The kernel wrote beside the rows of {name}.")


def _framed(buffer: BufferPlan, row_bytes: int, gap: int) -> tuple[Array, Array]:
    """The bytes of a larger array, and those of the buffer's rows in it, from element 1 on."""
    item = buffer.dtype.itemsize
    shape = buffer.nbytes // row_bytes + 2 * _MARGIN, row_bytes + gap * item
    frame = np.full(shape, _FILL, np.uint8)
    return frame, frame[_MARGIN:-_MARGIN, item : item + row_bytes]
