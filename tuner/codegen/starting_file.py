"""`init`: guesses a TOML space from a kernel's source, for its user to correct."""

import json
import keyword
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tuner.codegen.kernel_text import Declaration, Kernel, KernelText, Macro, closing
from tuner.errors import RequestError, suggestion
from tuner.space.argument_types import checked
from tuner.space.c_types import NUMBERS, built_in, stored_lanes
from tuner.space.declarations import TAKEN_NAMES
from tuner.space.scalars import RESERVED_NAMES
from tuner.space.source import Source, render_own_template

_SIZE = re.compile(
    r"(?!.*(step|iter))([nmkwh]|n[xyzijk]|n[a-z]+s|(num|n_|size)\w+"
    r"|\w*(size|len|length|count|width|height|depth|rows|cols|columns))",
    re.I,
)
_GROUP = re.compile(
    r"wg|group|block|local_?(size|[xyz]$)|threads|^([lb][sxyz]|t(ile|s)(_?size)?)$", re.I
)
_ALONG = (r"w(idth)?|n?col\w*|nx", r"h(eight)?|n?rows|ny", r"d(epth)?|nz")
# By the number of the grid's axes: the length of a dimension, and the sides of a work-group.
_LENGTHS = {1: 1_000_000, 2: 1024, 3: 128}
_SIDES = {1: [64, 32, 128, 256], 2: [16, 4, 8, 32], 3: [4, 2, 8]}
_UNKNOWN_BYTES = 16
_PIXEL_TYPES = {"f": "float32", "ui": "uint8", "i": "int32"}


@checked()
def init(
    file: str | os.PathLike[str],
    *,
    kernel: str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Path:
    """Writes a commented TOML space for a kernel, from its signature and its undefined macros.

    Args:
        file: The kernel's source.
        kernel: Which kernel, if the file has several.
        out: The file to write, which must be new. The default is `file` with the suffix `.toml`.

    Example:
        with open("ones.cl", "w") as file:
            file.write("kernel void ones(global float *y, int n)"
                       "{ int i = get_global_id(0); if (i < n) y[i] = 1; }")
        print(tuner.init("ones.cl").read_text())
    """
    path = Path(file).expanduser()
    text = KernelText(Source(path, (), ()).render({}, {}))
    target = path.with_suffix(".toml") if out is None else Path(out).expanduser()
    if target.suffix.lower() != ".toml":
        raise RequestError(f"{target} must end in .toml, so that --space can tell its format.")
    guess = _Guess(text, _chosen(text.kernels(), kernel, path))
    source = _relative(path, target.parent)
    content = render_own_template("init/space.toml.mako", guess=guess, source=source, toml=_toml)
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


def _chosen(kernels: dict[str, Kernel], name: str | None, path: Path) -> Kernel:
    if not kernels:
        raise RequestError(f"{path} has no `__kernel void NAME(...)`. Give a file of OpenCL C.")
    if name is None and len(kernels) > 1:
        raise RequestError(
            f"{path} has the kernels {', '.join(kernels)}. Choose one with --kernel."
        )
    if name is not None and name not in kernels:
        raise RequestError(f"{path} has no kernel {name!r}. {suggestion(name, kernels)}")
    return kernels[name or next(iter(kernels))]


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


class _Entry(NamedTuple):
    """A key or a table of the file, with a comment for what its user should check."""

    value: Any
    comment: str = ""


class _Guess:
    def __init__(self, text: KernelText, kernel: Kernel) -> None:
        self._text, self.kernel, self._macros = text, kernel, text.macros()
        axes = re.findall(r"get_(?:global_id|group_id|local_id)\s*\(\s*([012])", kernel.body)
        self._rank = 1 + int(max(axes, default=0))
        self._taken = {*text.words, *TAKEN_NAMES}
        sizes = [x.name for x in kernel.parameters if _is_whole(x) and _SIZE.fullmatch(x.name)]
        self._sizes = {name: self._usable(name) for name in sizes}
        self._grid = self._grid_dims()
        self.dims = dict.fromkeys([*self._grid[::-1], *self._sizes.values()], _LENGTHS[self._rank])
        self.any_size = {*self._sizes.values()} == {*self._grid}
        self.params: dict[str, _Entry] = {}
        self.local_size = self._group()
        for name, macro in self._macros.items():
            if macro.has_value:
                self.params.setdefault(name, self._values(name, macro))
        self.switches = [name for name in self._macros if name not in self.params]
        self.global_size = [self._items_along(axis) for axis in range(self._rank)]
        self.buffers: dict[str, _Entry] = {}
        self.scalars: dict[str, _Entry] = {}
        self.structs: dict[str, dict[str, str]] = {}
        self.args = [self._argument(parameter) for parameter in kernel.parameters]

    def _new(self, name: str) -> str:
        """A parameter becomes a macro, so its name must be none of the source's."""
        while name in self._taken or keyword.iskeyword(name):
            name += "_"
        self._taken.add(name)
        return name

    def _usable(self, name: str, *reserved: str) -> str:
        is_free = name not in (*TAKEN_NAMES, *reserved)
        return name if is_free and not keyword.iskeyword(name) else self._new(name)

    def _grid_dims(self) -> list[str]:
        """For each axis, the size that its index is compared with, or one with a fitting name."""
        found: list[str | None] = []
        for axis in range(self._rank):
            indices = re.findall(
                rf"(\w+)\s*=[^;,=]*get_(?:global|group)_id\s*\(\s*{axis}", self.kernel.body
            )
            index = "|".join([rf"get_global_id\s*\(\s*{axis}\s*\)", *indices])
            bounds = re.findall(rf"\b(?:{index})\s*(?:<|>=)\s*(\w+)", self.kernel.body)
            named = [
                name
                for name in self._sizes
                if self._rank > 1 and re.fullmatch(_ALONG[axis], name, re.I)
            ]
            found.append(
                next((self._sizes[x] for x in (*bounds, *named) if x in self._sizes), None)
            )
        # The end of a loop from 0 is a length that each work-item walks, and no axis of the grid.
        walked = re.findall(r"=\s*0\s*;\s*\w+\s*<\s*(\w+)", self.kernel.body)
        spare = (
            ours for name, ours in self._sizes.items() if ours not in found and name not in walked
        )
        usual = ["n"] if self._rank == 1 else ["width", "height", "depth"]
        return [
            name or next(spare, None) or self._new(usual[axis]) for axis, name in enumerate(found)
        ]

    def _group(self) -> list[str]:
        sides = self.kernel.required_group[: self._rank]
        named = [
            name for name, macro in self._macros.items() if macro.is_in_code and _GROUP.search(name)
        ]
        for axis in "xyz"[len(sides) : self._rank]:
            own = [name for name in named if name.lower().endswith(axis)]
            shared = [name for name in named if name[-1].lower() not in "xyz"]
            new = "WG" if self._rank == 1 else f"WG_{axis.upper()}"
            sides.append([*own, *shared, ""][0] or self._new(new))
        for name in sides:
            if name in self._macros or name not in self._text.words | set(
                self.kernel.required_group
            ):
                default = self._macros.get(name, Macro()).default
                self.params[name] = _Entry(
                    _default_first(default, _SIDES[self._rank]), "A side of the work-group"
                )
        return [self._text.value_of(side).replace("/", "//") for side in sides]

    def _values(self, name: str, macro: Macro) -> _Entry:
        if macro.is_a_type:
            return _Entry(["float"], "A type. It must fit the buffers' dtype.")
        if _SIZE.fullmatch(name) and not re.search("tile|vec|unroll|block|group", name, re.I):
            return _Entry(
                [int(macro.default or _LENGTHS[self._rank])],
                "A size? Then keep it equal to the buffers'.",
            )
        if not macro.is_in_code:
            values = macro.compared_with if max(macro.compared_with, default=0) > 1 else (0, 1)
            return _Entry(_default_first(macro.default, sorted(values)), "Only #if uses it.")
        return _Entry(_default_first(macro.default, [1, 2, 4, 8]))

    def _items_along(self, axis: int) -> str:
        """A macro that multiplies the index is the number of elements for each work-item."""
        index = rf"get_global_id\s*\(\s*{axis}\s*\)"
        factors = re.findall(rf"{index}\s*\*\s*(\w+)|(\w+)\s*\*\s*{index}", self.kernel.body)
        share = next((name for pair in factors for name in pair if name in self.params), None)
        return f"ceil_div({self._grid[axis]}, {share})" if share else self._grid[axis]

    def _argument(self, parameter: Declaration) -> Any:
        c_type, name = parameter.c_type, self._usable(parameter.name)
        if c_type == "sampler_t":
            return {"sampler": "clamp_to_edge", "filter": "nearest"}
        if parameter.name in self._sizes:
            name, number = self._sizes[parameter.name], NUMBERS[c_type]
            return name if number in ("int32", "uint32") else f"{number}({name})"
        if c_type.startswith("image"):
            return self._image(name, parameter)
        dtype, comment = self._dtype(c_type)
        if "local" in parameter.qualifiers:
            known = built_in(c_type)
            nbytes = known[0].itemsize * stored_lanes(known[1]) if known else _UNKNOWN_BYTES
            return {"local": " * ".join([str(nbytes), *self.local_size])}
        if not (parameter.is_pointer or parameter.lengths):
            name = self._usable(name, *RESERVED_NAMES)
            self.scalars[name] = _Entry({"dtype": dtype, "default": self._default(c_type)}, comment)
            return name
        shape: list[Any] = self._grid[::-1]
        if (known := built_in(c_type)) and known[1] not in (1, 3):
            dtype, shape = known[0].name, [*shape, known[1]]
        role = self._role(parameter)
        if (
            role != "out"
            and _is_whole(parameter._replace(is_pointer=False, lengths=""))
            and "char" not in c_type
        ):
            comment = 'If these are indices, add fill = { high = "..." } or data = "FILE.npy".'
        self.buffers[name] = _Entry({"role": role, "dtype": dtype, "shape": shape}, comment)
        return name

    def _image(self, name: str, parameter: Declaration) -> dict[str, str]:
        found = re.search(rf"_image(f|ui|i)\s*\(\s*{parameter.name}\b", self.kernel.body)
        rank = 3 if "3d" in parameter.c_type else 2
        shape = [*[_LENGTHS[3]] * rank, *self._grid[::-1]][-rank:]
        role, access = "in", "read"
        if "write_only" in parameter.qualifiers:
            role, access = "out", "write"
        elif "read_write" in parameter.qualifiers:
            role, access = "inout", "read_write"
        table = {
            "role": role,
            "dtype": _PIXEL_TYPES[found[1] if found else "f"],
            "shape": [*shape, 4],
        }
        self.buffers[name] = _Entry(table, "The last axis has the channels: 1, 2 or 4.")
        return {"image": name, "access": access}

    def _role(self, parameter: Declaration) -> str:
        if parameter.qualifiers & {"const", "constant"}:
            return "in"
        uses = set(self._uses(parameter.name))
        return "in" if uses == {"read"} else "out" if uses == {"write"} else "inout"

    def _uses(self, name: str) -> Iterator[str]:
        """How the body uses a pointer. Anything but a plain read or write could be both."""
        body = self.kernel.body
        for found in re.finditer(rf"(?<![\w.]){name}\b\s*", body):
            before = body[: found.start()].rstrip()
            after = (
                body[closing(body, found.end()) + 1 :].lstrip()
                if body[found.end() :].startswith("[")
                else None
            )
            call = re.search(r"\b(vload|vstore)\w*\s*\([^;]*,$", before)
            if after is None:
                yield {"vload": "read", "vstore": "write"}[call[1]] if call else "both"
            elif re.match(r"=[^=]", after):
                yield "write"
            else:
                changes = re.match(r"[\w.\s]*(\+\+|--|([-+*/%&|^]|<<|>>)?=(?!=))", after)
                yield "both" if changes or re.search(r"(?<!&)&$|\+\+$|--$", before) else "read"

    def _dtype(self, c_type: str) -> tuple[str, str]:
        """The name of the type in the file, and a comment if that is only a guess."""
        if known := built_in(c_type):
            return known[0].name + f"x{known[1]}" * (known[1] > 1), ""
        if c_type not in self._text.structs:
            return "float32", f"The kernel's type is {c_type}. Check this one."
        if c_type not in self.structs:
            fields = {x.name: self._dtype(x.c_type)[0] + x.lengths for x in self._fields(c_type)}
            self.structs[c_type] = fields
        return c_type, ""

    def _fields(self, struct: str) -> list[Declaration]:
        """A pointer or the struct itself can be no field of a kernel's argument."""
        return [x for x in self._text.structs[struct] if not x.is_pointer and x.c_type != struct]

    def _default(self, c_type: str) -> Any:
        if c_type in self._text.structs:
            return {x.name: self._default(x.c_type) for x in self._fields(c_type) if not x.lengths}
        number, lanes = built_in(c_type) or (None, 1)
        # A factor of 1 would hide a variant that leaves it out.
        value = 1 if number is not None and number.kind in "iu" else 0.5
        return [value] * lanes if lanes > 1 else value


def _is_whole(parameter: Declaration) -> bool:
    is_plain = not (parameter.is_pointer or parameter.lengths)
    return is_plain and "int" in NUMBERS.get(parameter.c_type, "")


def _default_first(default: str, values: list[int]) -> list[int]:
    return list(dict.fromkeys([*[int(default or 0)] * bool(default), *values]))
