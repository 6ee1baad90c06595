"""Compares a launch's arguments with what the kernel declares."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from tuner.errors import SignatureError
from tuner.space.plan import Argument, BufferPlan, Image, LaunchPlan, LocalBytes

_C_TYPES = {"char": "i1", "short": "i2", "int": "i4", "long": "i8", "float": "f4", "double": "f8"}
_SPACES = cl.kernel_arg_address_qualifier


def check_signature(kernel: cl.Kernel, launch: LaunchPlan, buffers: Sequence[BufferPlan]) -> None:
    if kernel.num_args != len(launch.args):
        raise SignatureError(
            "launch_error",
            f"{launch.kernel} takes {kernel.num_args} arguments, and args has {len(launch.args)}. "
            "List them all, in the kernel's order.",
        )
    dtypes = {buffer.name: buffer.dtype for buffer in buffers}
    for position, argument in enumerate(launch.args):
        try:
            name = kernel.get_arg_info(position, cl.kernel_arg_info.NAME)
            c_type = kernel.get_arg_info(position, cl.kernel_arg_info.TYPE_NAME)
            space = kernel.get_arg_info(position, cl.kernel_arg_info.ADDRESS_QUALIFIER)
        except cl.Error:
            # The driver kept no argument info. Verification still stands behind this check.
            return
        if complaint := _complaint(argument, str(c_type), space, dtypes):
            raise SignatureError(
                "launch_error",
                f"Argument {position} of {launch.kernel} is `{c_type} {name}`, and {complaint}.",
            )


def _complaint(
    argument: Argument, c_type: str, space: object, dtypes: dict[str, np.dtype[Any]]
) -> str:
    if "image2d" in c_type or isinstance(argument, Image):
        fits = "image2d" in c_type and isinstance(argument, Image)
        return "" if fits else "an image2d_t and tuner.Image(name) go only with each other"
    if space == _SPACES.LOCAL:
        return "" if isinstance(argument, LocalBytes) else "it needs tuner.Local(nbytes)"
    known = re.fullmatch(rf"(u?)({'|'.join(_C_TYPES)})(\d*)\*?", c_type.replace(" ", ""))
    wanted = np.dtype(_C_TYPES[known[2]].replace("i", known[1] or "i")) if known else None
    if space == _SPACES.PRIVATE:
        if not isinstance(argument, np.generic):
            return "it needs a NumPy scalar"
        given = argument.dtype
        if wanted is None or given.kind not in "iuf":
            return ""
        fits = (given.itemsize, given.kind == "f") == (wanted.itemsize, wanted.kind == "f")
        return "" if fits else f"it was given {given}. Pass np.{wanted}(...)"
    if not isinstance(argument, str):
        return "it needs an array"
    given = dtypes[argument]
    if wanted is None or _may_point_to(wanted, given):
        return ""
    return f"it was given an array of {given}. Convert that with .astype(np.{wanted})"


def _may_point_to(wanted: np.dtype[Any], given: np.dtype[Any]) -> bool:
    """Kernels do read packed bytes, complex pairs and structures through other types."""
    if given.kind not in "iuf" or given.itemsize == 1 or wanted.itemsize == 1:
        return True
    if wanted.kind == "f":
        return wanted == given
    return wanted.itemsize >= given.itemsize
