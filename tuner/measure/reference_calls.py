"""Calls a reference: a user's function, a kernel, or outputs that are known already."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tuner import host
from tuner.errors import MachineError, RequestError, VariantError
from tuner.expr.formula import Scalars
from tuner.measure.data import DataGenerator, Dataset, users_code
from tuner.measure.setup import Setup
from tuner.space.array_protocols import numpy_view
from tuner.space.dtypes import field_names, has_floats, is_uniform, joined
from tuner.space.plan import Array, Arrays, BufferPlan, Plan
from tuner.space.reference import Answer, ReferencePlan

Capture = Callable[[Plan, Dataset], Arrays]


class Reference(ABC):
    """Takes and returns columns, so that the tolerance need not know of structs."""

    # Whether the reference can run on float64 copies of the inputs.
    widens = False
    # Whether the reference can be given invalid indices, which would crash a kernel.
    is_safe = False
    # Whether the reference can answer for other inputs than the given ones.
    computes = True

    def __init__(self, buffers: Sequence[BufferPlan]) -> None:
        self._inputs = [buffer for buffer in buffers if buffer.is_input]
        self._outputs = [buffer for buffer in buffers if buffer.is_output]

    @abstractmethod
    def outputs(self, inputs: Arrays) -> dict[str, Any]:
        """Returns what the reference gives for each output. It is allowed to change `inputs`."""

    def arguments(self, inputs: Arrays) -> Arrays:
        """Returns copies of the inputs. If it `widens`, floats are converted to float64."""
        copies = {}
        for name, array in inputs.items():
            wide = self.widens and array.dtype.kind in "fc"
            copies[name] = np.empty(
                array.shape, np.result_type(array, float) if wide else array.dtype
            )
            host.copy(copies[name], array)
        return copies

    def __call__(self, arguments: Arrays) -> Arrays:
        returned = self.outputs({b.name: joined(b, arguments) for b in self._inputs})
        compared = (b for b in self._outputs if self.computes or returned[b.name] is not None)
        return {path: x for b in compared for path, x in _as_columns(b, returned[b.name]).items()}


class FunctionReference(Reference):
    is_safe = True

    def __init__(self, setup: Setup, function: Callable[..., Any], scalars: Scalars) -> None:
        super().__init__(setup.buffers)
        self._function = setup.with_names(function, len(self._inputs), scalars)
        self.computes = not isinstance(function, Answer)
        # If all outputs are integers, they depend on how the floats round. So the types are kept.
        self.widens = self.computes and not setup.verify and any(map(has_floats, self._outputs))

    def outputs(self, inputs: Arrays) -> dict[str, Any]:
        with users_code("The reference"):
            returned = self._function(*inputs.values())
        names = [buffer.name for buffer in self._outputs]
        is_a_struct = len(names) == 1 and bool(self._outputs[0].dtype.names)
        if isinstance(returned, Mapping) and (names[0] in returned or not is_a_struct):
            returned = [returned.get(name) for name in names]
        elif len(names) == 1 and not (isinstance(returned, tuple) and len(returned) == 1):
            returned = [returned]
        if not isinstance(returned, tuple | list) or len(returned) != len(names):
            raise RequestError(f"The reference must return a tuple of {', '.join(names)}.")
        return dict(zip(names, returned, strict=True))


class KernelReference(Reference):
    def __init__(
        self, kernel: ReferencePlan, dataset: Dataset, generator: DataGenerator, capture: Capture
    ) -> None:
        super().__init__(dataset.buffers)
        self._kernel, self._generator, self._capture = kernel, generator, capture
        defaults = kernel.plan.scalars
        scalars = {
            name: value if value.dtype.names else value.astype(defaults[name].dtype)
            for name, value in dataset.scalars.items()
            if name in defaults
        }
        buffers = tuple(buffer for buffer in kernel.plan.buffers if buffer.role != "scratch")
        self._dataset = replace(dataset, buffers=buffers, scalable=frozenset(), scalars=scalars)

    def outputs(self, inputs: Arrays) -> dict[str, Any]:
        kernel = self._kernel
        own = {theirs: inputs[ours] for theirs, ours in kernel.inputs.items()}
        try:
            results = self._capture(kernel.plan, self._generator.holding(self._dataset, own))
        except VariantError as error:
            if not kernel.name or isinstance(error, MachineError):
                raise
            raise RequestError(
                f"The reference {kernel.name} failed ({error.status}): {error}"
            ) from None
        shapes = {buffer.name: buffer.shape for buffer in self._outputs}
        return {ours: results[x].reshape(shapes[ours]) for x, ours in kernel.outputs.items()}


def _as_columns(buffer: BufferPlan, value: Any) -> Arrays:
    if not buffer.dtype.names:
        return {buffer.name: _shaped(buffer, value)}
    fields = dict(_fields(buffer, value))
    if is_uniform(buffer.dtype):
        rows = [np.reshape(each, (buffer.count, -1)) for each in fields.values()]
        return {buffer.name: np.concatenate(rows, axis=1)}
    return fields


def _fields(buffer: BufferPlan, value: Any) -> list[tuple[str, Array]]:
    """The innermost fields: from a structured array, a dict, or an array's last axis."""
    names = field_names(buffer.dtype)
    if not names:
        return [(buffer.name, _shaped(buffer, value))]
    if not isinstance(value, Mapping):
        with users_code(f"Reading the reference's {buffer.name}"):
            array = numpy_view(value)
        if array.dtype.names:
            own = field_names(array.dtype)
            # Fields of other names go by their order, as NumPy assigns them.
            by_order = len(own) == len(names) and set(own).isdisjoint(names)
            value = {
                ours: array[x] for x, ours in zip(own, names if by_order else own, strict=True)
            }
        elif array.size == buffer.count * len(names) and array.shape[-1:] != (1,):
            value = dict(zip(names, array.reshape(buffer.count, -1).T, strict=True))
        else:
            value = {}
    if missing := [name for name in names if name not in value]:
        raise RequestError(
            f"The reference returned no field {missing[0]!r} for {buffer.name}. Return an array of "
            f"its dtype, or a dict with {', '.join(names)}."
        )
    found = []
    for name in names:
        dtype = buffer.dtype[name]
        part = BufferPlan(f"{buffer.name}.{name}", "out", buffer.shape + dtype.shape, dtype.base)
        found += _fields(part, value[name])
    return found


def _shaped(buffer: BufferPlan, value: Any) -> Array:
    with users_code(f"Reading the reference's {buffer.name}"):
        array = numpy_view(value)
    flat = 1 in (array.ndim, len(buffer.shape)) or array.size == 1
    fits = array.size == buffer.count and (flat or array.shape == buffer.shape)
    is_needlessly_complex = array.dtype.kind == "c" and buffer.dtype.kind != "c"
    if not fits or array.dtype.kind in "OSU" or is_needlessly_complex:
        what = "None" if value is None else f"{array.dtype} of shape {array.shape}"
        raise RequestError(
            f"The reference returned {what} for {buffer.name}. "
            f"Return numbers of the shape {buffer.shape}."
        )
    if np.ma.is_masked(value):
        raise RequestError(
            f"The reference returned masked values for {buffer.name}, and every value is compared. "
            "Return .filled(VALUE) of that array."
        )
    complex_type = np.result_type(array, np.complex64) if buffer.dtype.kind == "c" else None
    return np.ascontiguousarray(array, complex_type)
