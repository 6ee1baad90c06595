"""Compares a launch's arguments with what the kernel declares."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from tuner.errors import SignatureError
from tuner.space.c_types import built_in, stored_lanes
from tuner.space.conversion import advice
from tuner.space.fields import number_types
from tuner.space.images import image_format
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


class Parameter(NamedTuple):
    """One parameter of a kernel, with the argument that it gets first."""

    label: str
    c_type: str
    space: object
    access: object
    argument: Argument


def parameters(kernel: cl.Kernel, launch: LaunchPlan, plan: Plan) -> Iterator[Parameter]:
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
        yield Parameter(label, str(c_type), space, access, resolved(argument, plan.scalars))


def check_signature(kernel: cl.Kernel, launch: LaunchPlan, plan: Plan) -> None:
    buffers = {buffer.name: buffer for buffer in plan.buffers}
    for parameter in parameters(kernel, launch, plan):
        if mismatch := _mismatch(parameter, buffers):
            raise SignatureError("launch_error", f"{parameter.label}, and {mismatch}.")


def struct_of(parameter: Parameter, plan: Plan) -> np.dtype[Any] | None:
    """The dtype that stands for a struct of the kernel's, if there is one."""
    argument = parameter.argument
    dtypes = {buffer.name: buffer.dtype for buffer in plan.buffers}
    dtype = dtypes[argument] if isinstance(argument, str) else getattr(argument, "dtype", None)
    is_struct = not (_built_in(parameter.c_type) or parameter.c_type.startswith(("void", "half")))
    return dtype if is_struct and dtype is not None and dtype.names else None


def _built_in(c_type: str) -> tuple[np.dtype[Any], int] | None:
    """The type of each lane, and the number of lanes in memory."""
    # Halves are often held as their bits, in any type.
    if c_type.startswith("half"):
        return None
    known = built_in(c_type.replace(" ", "").removesuffix("*"))
    return known and (known[0], stored_lanes(known[1]))


def _mismatch(parameter: Parameter, buffers: dict[str, BufferPlan]) -> str:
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
    wanted = _built_in(c_type)
    if parameter.space == _SPACES.PRIVATE:
        if not isinstance(argument, np.generic):
            return "it needs a NumPy scalar"
        return _value_mismatch(argument.dtype, *wanted) if wanted else ""
    if argument is None:
        return ""
    if not isinstance(argument, str):
        return "it needs an array"
    given = buffers[argument].dtype
    if wanted is None or _may_point_to(wanted[0], given):
        return ""
    return f"it was given an array of {given}. {advice(given, [wanted[0]])}".removesuffix(".")


def _image_mismatch(parameter: Parameter, image: ImagePlan, buffer: BufferPlan) -> str:
    rank = len(image_format(image, buffer).region)
    if f"image{rank}d_t" not in parameter.c_type:
        advice = ". channel_axis= tells what the last axis is" * (len(buffer.shape) == 3)
        return f"it was given a {rank}-D image of the shape {buffer.shape}{advice}"
    if parameter.access in (_ACCESS.WRITE_ONLY, _ACCESS.READ_WRITE) and not image.stores:
        return 'the kernel writes it. Give the Image access="write", or in define an Out'
    if parameter.access == _ACCESS.READ_ONLY and image.stores:
        return 'the kernel only reads it. Give the Image access="read", or in define an In'
    if parameter.access == _ACCESS.READ_WRITE and not image.loads:
        return 'the kernel reads it too. Give the Image access="read_write"'
    return ""


def _value_mismatch(given: np.dtype[Any], number: np.dtype[Any], lanes: int) -> str:
    # Raw bytes, or a struct of mixed fields, may hold any bits.
    kinds = {each.kind for each in number_types(given)}
    is_alike = "V" in kinds or any((kind == "f") == (number.kind == "f") for kind in kinds)
    if given.itemsize == lanes * number.itemsize and is_alike:
        return ""
    remedy = f"np.array([...], np.{number})" if lanes > 1 else f"np.{number}(...)"
    return f"it was given {f'{given.itemsize} bytes' if given.names else given}. Pass {remedy}"


def _may_point_to(wanted: np.dtype[Any], given: np.dtype[Any]) -> bool:
    """Allows the pointer types used to read packed bytes, complex numbers and structs."""
    if given.kind not in "iuf" or given.itemsize == 1 or wanted.itemsize == 1:
        return True
    if wanted.kind == "f":
        return wanted == given
    return wanted.itemsize >= given.itemsize
