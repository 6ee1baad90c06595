"""Compares a launch's arguments with what the built kernel declares, before it runs."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from tuner.errors import SignatureError, VariantError
from tuner.space.c_types import built_in, image_format, stored_lanes
from tuner.space.dtypes import advice, field_names, number_types
from tuner.space.plan import (
    Argument,
    BufferPlan,
    ImagePlan,
    LaunchPlan,
    LocalBytes,
    Plan,
    SamplerPlan,
    resolved,
)

_INFO, _SPACES = cl.kernel_arg_info, cl.kernel_arg_address_qualifier
_ACCESS = cl.kernel_arg_access_qualifier
# Evaluates C expressions on a `cltune_struct` of a given type. Gives [] if they do not compile.
Evaluate = Callable[[str, Sequence[str]], list[int]]


class _Parameter(NamedTuple):
    """One parameter of a kernel, with the argument that it gets first."""

    label: str
    c_type: str
    space: object
    access: object
    argument: Argument


def check_launch(
    kernels: Mapping[str, cl.Kernel], launch: LaunchPlan, plan: Plan, device: cl.Device
) -> None:
    kernel = kernels.get(launch.kernel)
    if kernel is None:
        names = ", ".join(kernels) or "none"
        message = f"The source has no kernel {launch.kernel!r}. Its kernels: {names}."
        raise SignatureError("launch_error", message)
    buffers = {buffer.name: buffer for buffer in plan.buffers}
    for parameter in _parameters(kernel, launch, plan):
        if mismatch := _mismatch(parameter, buffers):
            raise SignatureError("launch_error", f"{parameter.label}, and {mismatch}.")
    # The driver counts `__local` arguments too. They may still be set for another plan.
    for position, argument in enumerate(launch.args):
        if isinstance(argument, LocalBytes):
            local: Any = cl.LocalMemory(argument.nbytes)
            kernel.set_arg(position, local)
    used = kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, device)
    # NVIDIA's count is too high by the arrays' alignment, and its compiler has checked them.
    has_only_arrays = not any(isinstance(argument, LocalBytes) for argument in launch.args)
    was_checked = has_only_arrays and device.platform.name.startswith("NVIDIA")
    if used > device.local_mem_size and not was_checked:
        raise VariantError(
            "launch_error",
            f"{launch.kernel} needs {used} bytes of local memory, and the device has "
            f"{device.local_mem_size}. State local_bytes to leave such configs out.",
        )


def _parameters(kernel: cl.Kernel, launch: LaunchPlan, plan: Plan) -> Iterator[_Parameter]:
    if kernel.num_args != len(launch.args):
        raise SignatureError(
            "launch_error",
            f"{launch.kernel} takes {kernel.num_args} arguments, and args has {len(launch.args)}. "
            "List them all, in the kernel's order.",
        )
    facts = (_INFO.NAME, _INFO.TYPE_NAME, _INFO.ADDRESS_QUALIFIER, _INFO.ACCESS_QUALIFIER)
    for position, argument in enumerate(launch.args):
        try:
            name, c_type, space, access = (kernel.get_arg_info(position, each) for each in facts)
        except cl.Error:
            # The driver kept no argument info. Verification will still catch a mismatch.
            return
        label = f"Argument {position} of {launch.kernel} is `{c_type} {name}`"
        yield _Parameter(label, str(c_type), space, access, resolved(argument, plan.scalars))


def _built_in(c_type: str) -> tuple[np.dtype[Any], int] | None:
    """The type of each lane, and the number of lanes in memory."""
    # Halves are often held as their bits, in any type.
    if c_type.startswith("half"):
        return None
    known = built_in(c_type.replace(" ", "").removesuffix("*"))
    return known and (known[0], stored_lanes(known[1]))


def _mismatch(parameter: _Parameter, buffers: dict[str, BufferPlan]) -> str:
    argument, c_type = parameter.argument, parameter.c_type
    if isinstance(argument, ImagePlan):
        return _image_mismatch(parameter, argument, buffers[argument.name])
    if re.search(r"\bimage[123]d\w*_t\b", c_type):
        return "it needs tuner.Image(...)"
    if (c_type == "sampler_t") != isinstance(argument, SamplerPlan):
        return "a sampler_t and tuner.Sampler(...) go only with each other"
    if isinstance(argument, SamplerPlan):
        return ""
    if parameter.space == _SPACES.LOCAL:
        return "" if isinstance(argument, LocalBytes) else "it needs tuner.Local(nbytes)"
    if parameter.space == _SPACES.PRIVATE:
        return _value_mismatch(argument, c_type)
    return _pointer_mismatch(argument, c_type, buffers)


def _pointer_mismatch(argument: Argument, c_type: str, buffers: dict[str, BufferPlan]) -> str:
    if argument is None:
        return ""
    if not isinstance(argument, str):
        return "it needs an array"
    given, wanted = buffers[argument].dtype, _built_in(c_type)
    if wanted is None or _may_point_to(wanted[0], given):
        return ""
    return f"it was given an array of {given}. {advice(given, [wanted[0]])}".removesuffix(".")


def _may_point_to(wanted: np.dtype[Any], given: np.dtype[Any]) -> bool:
    """Allows the pointer types used to read packed bytes, complex numbers and structs."""
    if given.kind not in "iuf" or given.itemsize == 1 or wanted.itemsize == 1:
        return True
    if wanted.kind == "f":
        return wanted == given
    return wanted.itemsize >= given.itemsize


def _image_mismatch(parameter: _Parameter, image: ImagePlan, buffer: BufferPlan) -> str:
    rank = len(image_format(image, buffer).region)
    if f"image{rank}d_t" not in parameter.c_type:
        hint = ". channel_axis= tells what the last axis is" if len(buffer.shape) == 3 else ""
        return f"it was given a {rank}-D image of the shape {buffer.shape}{hint}"
    if parameter.access in (_ACCESS.WRITE_ONLY, _ACCESS.READ_WRITE) and not image.stores:
        return 'the kernel writes it. Give the Image access="write", or in define an Out'
    if parameter.access == _ACCESS.READ_ONLY and image.stores:
        return 'the kernel only reads it. Give the Image access="read", or in define an In'
    if parameter.access == _ACCESS.READ_WRITE and not image.loads:
        return 'the kernel reads it too. Give the Image access="read_write"'
    return ""


def _value_mismatch(argument: Argument, c_type: str) -> str:
    if not isinstance(argument, np.generic):
        return "it needs a NumPy scalar"
    if (wanted := _built_in(c_type)) is None:
        return ""
    given, (number, lanes) = argument.dtype, wanted
    # Raw bytes, or a struct of mixed fields, may hold any bits.
    kinds = {each.kind for each in number_types(given)}
    is_alike = "V" in kinds or any((kind == "f") == (number.kind == "f") for kind in kinds)
    if given.itemsize == lanes * number.itemsize and is_alike:
        return ""
    remedy = f"np.array([...], np.{number})" if lanes > 1 else f"np.{number}(...)"
    what = f"{given.itemsize} bytes" if given.names else str(given)
    return f"it was given {what}. Pass {remedy}"


def check_structs(
    kernels: Mapping[str, cl.Kernel], plan: Plan, known: set[tuple[str, int]], evaluate: Evaluate
) -> None:
    """Compares each struct's layout with its dtype. Adds those that are right to `known`."""
    for launch in plan.launches:
        for parameter in _parameters(kernels[launch.kernel], launch, plan):
            dtype, c_type = _struct_dtype(parameter, plan), parameter.c_type.rstrip("* ")
            if dtype is None or (c_type, dtype.itemsize) in known:
                continue
            if fault := _layout_fault(c_type, dtype, evaluate):
                raise SignatureError(
                    "launch_error",
                    f"{parameter.label}. {fault} OpenCL aligns each field to its size, and a "
                    "vector to its whole size. Give the dtype the struct's order and "
                    "align=True, or offsets and an itemsize.",
                )
            known.add((c_type, dtype.itemsize))


def _struct_dtype(parameter: _Parameter, plan: Plan) -> np.dtype[Any] | None:
    """The dtype that stands for a struct of the kernel's, if there is one."""
    if _built_in(parameter.c_type) or parameter.c_type.startswith(("void", "half")):
        return None
    argument = parameter.argument
    dtypes = {buffer.name: buffer.dtype for buffer in plan.buffers}
    dtype = dtypes[argument] if isinstance(argument, str) else getattr(argument, "dtype", None)
    return dtype if dtype is not None and dtype.names else None


def _layout_fault(c_type: str, dtype: np.dtype[Any], evaluate: Evaluate) -> str:
    names = [name for name in field_names(dtype) if name.isascii() and name.isidentifier()]
    places = [f"(char *)&cltune_struct.{name} - (char *)&cltune_struct" for name in names]
    size_of = f"sizeof({c_type})"
    # The offsets compile only if the dtype has the struct's own names.
    values = evaluate(c_type, [size_of, *places]) or evaluate(c_type, [size_of])
    size, *offsets = values or [0]
    # One element of the dtype may hold several structs.
    if size and dtype.itemsize % size:
        return f"That struct has {size} bytes, and the dtype has {dtype.itemsize}."
    assert dtype.fields
    for name, offset in zip(names, offsets, strict=False):
        if (own := dtype.fields[name][1]) != offset:
            return f"That struct has {name} at byte {offset}, and the dtype at byte {own}."
    return ""
