"""`init`: writes a TOML space for a file's kernels, for its user to correct."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tuner.clc.reading import ANY_DEVICE
from tuner.clc.tree import Node, deep_trees, kernels_of
from tuner.errors import CltuneError, RequestError, suggestion
from tuner.frontends.init.kernel_file import KernelFile
from tuner.frontends.init.space_guess import SpaceGuess
from tuner.hardware.device import Selector
from tuner.measure.driver_queries import compiler_macros
from tuner.measure.health import choose
from tuner.space.argument_types import checked
from tuner.space.source import Source, render_own_template


@checked()
@deep_trees()
def init(
    file: str | os.PathLike[str],
    *,
    kernel: str | None = None,
    out: str | os.PathLike[str] | None = None,
    device: Selector = None,
    options: str | Sequence[str] = (),
) -> Path:
    """Writes a commented TOML space for kernels, from their signatures and undefined macros.

    Several kernels become launches that repeat together, and share buffers and scalars by name.

    Args:
        file: The kernels' source.
        kernel: Which kernel, or several in their order, as in `"a,b"`. Default: all in the file.
        out: The file to write, which must be new. The default is `file` with the suffix `.toml`.
        device: The device whose predefined macros decide each `#if`. Default: the preferred one.
        options: Compiler options for the space, such as `-D` for a macro that is not to be tuned.

    Example:
        with open("ones.cl", "w") as file:
            file.write("kernel void ones(global float *y, int n)"
                       "{ int i = get_global_id(0); if (i < n) y[i] = 1; }")
        print(tuner.init("ones.cl").read_text())
    """
    path = Path(file).expanduser()
    given = Source(path, (), options)
    target = path.with_suffix(".toml") if out is None else Path(out).expanduser()
    if target.suffix.lower() != ".toml":
        raise RequestError(f"{target} must end in .toml, so that --space can tell its format.")
    text = given.render({}, {})
    if "kernel" not in " ".join([text, *given.options]):
        raise _no_kernel(path)
    read = KernelFile(text, given.options, _macros_of(device, text))
    content = render_own_template(
        "init/space.toml.mako",
        guess=SpaceGuess(read, _chosen(kernels_of(read.tree), kernel, path)),
        source=_relative(path, target.parent),
        options=given.options,
        include_dirs=[_relative(folder, target.parent) for folder in given.directories[1:]],
        toml=_toml,
    )
    try:
        with target.open("x", encoding="utf-8") as written:
            written.write(content)
    except FileExistsError:
        raise RequestError(
            f"{target} exists already. Remove it, or give another with --out."
        ) from None
    except OSError as error:
        raise RequestError(f"Cannot write {target}: {error.strerror}. Check the path.") from None
    return target


def _macros_of(device: Selector, source: str) -> Sequence[str]:
    """A machine without OpenCL can prepare a file too."""
    try:
        chosen = choose(device)
    except CltuneError:
        if device is None:
            return ANY_DEVICE
        raise
    return compiler_macros(chosen, source)


def _no_kernel(path: Path) -> RequestError:
    return RequestError(
        f"{path} has no `__kernel void NAME(...)`. Give a file of OpenCL C. If an #if hides the "
        "kernel, define its macro, as with --options=-DNAME."
    )


def _chosen(kernels: dict[str, Node], wanted: str | None, path: Path) -> list[Node]:
    if not kernels:
        raise _no_kernel(path)
    names = list(kernels) if wanted is None else [name.strip() for name in wanted.split(",")]
    for name in names:
        if name not in kernels:
            raise RequestError(f"{path} has no kernel {name!r}. {suggestion(name, kernels)}")
    return [kernels[name] for name in names]


def _relative(path: Path, folder: Path) -> str:
    path, folder = path.resolve(), folder.resolve()
    # On Windows, no relative path leads to another drive.
    return Path(os.path.relpath(path, folder) if path.drive == folder.drive else path).as_posix()


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{name} = {_toml(each)}' for name, each in value.items())} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)
