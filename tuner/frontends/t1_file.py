"""Reads T1, the format of a tuning problem in Kernel Tuner and KTT. Nothing in it is run."""

import json
import keyword
import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tuner.errors import RequestError, suggestion
from tuner.expr.expression import Scope
from tuner.frontends.document import (
    EXPRESSION_TEXT,
    MAX_PARAMETERS,
    NUMBER,
    Table,
    ValueLists,
    read_document,
    with_fixed_dims,
    without_lists,
)
from tuner.frontends.file_data import (
    ByIndex,
    Comparison,
    Comparisons,
    Uniform,
    materialised,
    read_raw,
)
from tuner.frontends.space import Space, fixed_size
from tuner.space.argument_types import (
    AMOUNT,
    ANYTHING,
    NAMES,
    PATH,
    TEXT,
    WHOLE,
    ArgumentType,
    list_of,
    one_of,
)
from tuner.space.c_types import built_in
from tuner.space.declarations import TAKEN_NAMES, Buffer, Launch, Local, check_name
from tuner.space.geometry import extent
from tuner.space.plan import Array, Arrays, Role
from tuner.space.reference import Answer
from tuner.space.scalars import RESERVED_NAMES, Scalar, typed, vector_dtype
from tuner.space.size import MAX_DIMENSION
from tuner.space.space import checked_dtype
from tuner.text import abridged, printable

_TOP = ("$schema", "General", "ConfigurationSpace", "KernelSpecification", "Search", "Budget")
_GENERAL = (
    "BenchmarkName",
    "FormatVersion",
    "LoggingLevel",
    "TimeUnit",
    "OutputFile",
    "OutputFormat",
)
# These choose a device or a way to measure. The command line does that here.
_UNUSED = ("Device", "Profiling", "SimulationInput")
_KERNEL = (
    "Language", "KernelName", "KernelFile", "CompilerOptions", "Arguments", "ReferenceArguments",
    "GlobalSize", "LocalSize", "GlobalSizeType", "SharedMemory", *_UNUSED,
    # Kernel Tuner's additions.
    "ProblemSize", "GridDivX", "GridDivY", "GridDivZ", "BenchmarkName", "Stream",
)  # fmt: skip
_FILL = ("FillType", "FillValue", "DataSource", "RandomSeed")
_ARGUMENT = (
    "Name",
    "Type",
    "TypeSize",
    "Size",
    "MemoryType",
    "AccessType",
    *_FILL,
    "Output",
    "MemType",
)
_REFERENCE = ("Name", "TargetName", "ValidationMethod", "ValidationThreshold", *_FILL)
_ROLES: dict[str, Role] = {"ReadOnly": "in", "WriteOnly": "out", "ReadWrite": "inout"}
_VALUE_TYPES: dict[str, Any] = {
    "int": int,
    "uint": int,
    "float": float,
    "bool": bool,
    "string": str,
}
_INTEGERS = [f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u")]
_FLOATS = [f"{x}{lanes}" for x in ("half", "float", "double") for lanes in ("", 2, 4, 8, 16)]
_BUDGETS = {
    "TuningDuration": "time",
    "ConfigurationCount": "trials",
    "ConfigurationFraction": "share",
}
_METHODS = ("SideBySideComparison", "SideBySideRelativeComparison", "AbsoluteDifference")
# What KTT allows if a file names a method and no threshold.
_THRESHOLD = 1e-4
_SIZE = WHOLE | EXPRESSION_TEXT


def read_t1(path: Path) -> tuple[Space, list[Path]]:
    """Returns the space, and the data files that it was made from."""
    document = read_document(path, partial(json.loads, parse_float=_number), "Fix the JSON there.")
    if not (
        isinstance(document, dict)
        and document.keys() & {"ConfigurationSpace", "KernelSpecification"}
    ):
        raise RequestError(
            "It is no T1 file: it has no ConfigurationSpace. For results, use `cltune import FILE`."
        )
    # The language goes first, because nothing else matters if the kernel cannot run.
    kernel = Table("", document).table("KernelSpecification")
    language = kernel.require("Language", TEXT.called('"OpenCL"'))
    if language != "OpenCL":
        raise RequestError(
            f"KernelSpecification.Language is {printable(language)}, and cltune runs only OpenCL. "
            "Port the kernel, or tune it with Kernel Tuner or KTT."
        )
    reader = _T1Reader(document, path)
    return reader.space(), reader.files


def _number(text: str) -> float:
    """To T1's schema, 1600.0 is an integer."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


class _T1Space(Space):
    @property
    def advice(self) -> str:
        if self.reference is not None:
            return "The ValidationThreshold in ReferenceArguments sets what is allowed."
        rounding = (
            "For rounding errors, give ReferenceArguments an entry with only a TargetName and a "
            "ValidationThreshold."
        )
        inputs = [buffer for buffer in self.inputs if buffer.name not in self.examples]
        random = [buffer.name for buffer in inputs if not isinstance(buffer.fill, ByIndex)]
        if not random or len(self.inputs) < 2:
            return rounding
        return (
            f"The values in {abridged(random)} are random. If configs read the same data from "
            "different Arguments, fill those to match, with the FillType Generator or BinaryRaw. "
            f"{rounding}"
        )


class _T1Reader:
    def __init__(self, document: dict[str, Any], path: Path) -> None:
        # T1's schema allows further fields in every object.
        self._unknown: dict[str, None] = {}
        self._top = top = Table("", document, _TOP, self._unknown)
        self._path = path
        self.files: list[Path] = []
        self._kernel = top.table("KernelSpecification", _KERNEL)
        self._configuration = top.table("ConfigurationSpace", ("TuningParameters", "Conditions"))
        self._params: dict[str, list[Any]] = {}
        self._baseline: dict[str, Any] = {}
        self._configuration.require("TuningParameters", ANYTHING.called("a list of parameters"))
        self._configuration.limit("TuningParameters", MAX_PARAMETERS)
        self._lists = ValueLists({"true": True, "false": False})
        for table in self._configuration.tables(
            "TuningParameters", ("Name", "Type", "Values", "Default")
        ):
            self._add_parameter(table)
        sizes = self._kernel.get("ProblemSize", _SIZE | list_of("a list of those", _SIZE), [])
        self._problem_size = sizes if isinstance(sizes, list) else [sizes]
        self._references = self._kernel.tables("ReferenceArguments", _REFERENCE)
        self._has_answers = any(table.among(_FILL) for table in self._references)
        self._buffers: dict[str, Buffer] = {}
        self._data: Arrays = {}
        self._names: list[str] = [*self._params]
        # By the names in the file, which need not be names here.
        self._targets: dict[str, Buffer] = {}

    def space(self) -> Space:
        top, kernel = self._top, self._kernel
        if kernel.get("SharedMemory", WHOLE):
            raise RequestError(
                "KernelSpecification.SharedMemory is CUDA's dynamic shared memory. In OpenCL, "
                "give an argument of the MemoryType Local."
            )
        args = [self._argument(*each) for each in enumerate(kernel.tables("Arguments", _ARGUMENT))]
        name = kernel.require("KernelName", TEXT)
        buffers, dims = with_fixed_dims([*self._buffers.values()], {})
        dtypes = [checked_dtype(buffer.dtype) for buffer in buffers]
        options = kernel.get("CompilerOptions", list_of("a list of strings", TEXT), [])
        space = _T1Space(
            top.table("General", _GENERAL).get("BenchmarkName", TEXT, name),
            source=self._source(),
            options=" ".join([*options, *self._macros_of_kernel_tuner()]),
            params=self._params,
            baseline=self._baseline,
            constraints=self._constraints(),
            dims=dims,
            size_limits=fixed_size(dims),
            dtypes=[dtype for dtype in dtypes if dtype.kind != "b"][:1] or [np.dtype("uint8")],
            buffers=buffers,
            launches=[Launch(name, args=args, **self._grid())],
            **self._criterion(),
        )
        space.use_test_data(self._data)
        space.budget = self._budget()
        if unused := self._unused():
            space.notes.append(f"Not used from {self._path.name}: {abridged(unused)}.")
        return space

    def _budget(self) -> dict[str, float]:
        positive = ArgumentType("a number over 0", lambda x: AMOUNT.fits(x) and x > 0)
        budget = {}
        for table in self._top.tables("Budget", ("Type", "BudgetValue")):
            kind = _BUDGETS[table.require("Type", one_of(*_BUDGETS))]
            budget[kind] = table.require("BudgetValue", positive)
        return budget

    def _unused(self) -> list[str]:
        unused = ["Search"] if self._top.get("Search") else []
        unused += [key for key in _UNUSED if self._kernel.get(key)]
        return [*unused, *self._unknown]

    def _source(self) -> Path:
        """Looks where either tuner would: beside the file, a folder up, and in the current one."""
        name, folder = self._kernel.require("KernelFile", TEXT), self._path.absolute().parent
        for path in (base / name.replace("\\", "/") for base in (folder, folder.parent, Path())):
            with suppress(OSError, ValueError):
                if path.is_file():
                    return Path(path)
        raise RequestError(
            f"KernelSpecification.KernelFile: there is no {folder / name}. Check the path."
        )

    def _macros_of_kernel_tuner(self) -> list[str]:
        """Its kernels may count on these."""
        if not self._problem_size:
            return []
        group = self._kernel.table("LocalSize")
        sizes = {f"block_size_{axis.lower()}": str(group.get(axis, _SIZE, 1)) for axis in "XYZ"}
        fixed = (f"-D{n}={x}" for n, x in sizes.items() if n not in self._params and x.isdecimal())
        return ["-Dkernel_tuner=1", *fixed]

    def _add_parameter(self, table: Table) -> None:
        name, kind = table.require("Name", TEXT), table.require("Type", one_of(*_VALUE_TYPES))
        values = table.require("Values", TEXT | list_of("a list", ANYTHING))
        if isinstance(values, str):
            values = self._lists.evaluate(table.key_of("Values"), values)
        convert = _VALUE_TYPES[kind]
        for value in values:
            is_number = isinstance(value, int | float) and abs(value) < 2**64
            is_exact = is_number and (convert is float or convert(value) == value)
            if not (convert is str or is_exact) or (kind == "uint" and value < 0):
                raise RequestError(
                    f"{table.key_of('Values')} has {value!r}, which is no {kind}. Check its Type."
                )
        with table.naming("Name"):
            check_name(name, self._params)
        self._params[name] = [*map(convert, values)]
        if table.get("Default") in self._params[name]:
            self._baseline[name] = table.get("Default")

    def _expression(self, table: Table, name: str, given: Any = None) -> str:
        """The text with T1's lists worked out. It is checked here, so an error names its key."""
        label = table.key_of(name)
        text = str(table.require(name, _SIZE) if given is None else given)
        problem_size = [int(x) if str(x).isdecimal() else x for x in self._problem_size]
        text = without_lists(label, text, {**self._params, "ProblemSize": problem_size})
        Scope(self._params).expression(label, text)
        return text

    def _constraints(self) -> list[str]:
        conditions = self._configuration.tables("Conditions", ("Parameters", "Expression"))
        return [self._expression(table, "Expression") for table in conditions]

    def _grid(self) -> dict[str, Any]:
        kernel = self._kernel
        grid, group = (kernel.table(name, ("X", "Y", "Z")) for name in ("GlobalSize", "LocalSize"))
        group.require("X", _SIZE)
        unit = kernel.get("GlobalSizeType", one_of("OpenCL", "CUDA", "Vulkan"), "OpenCL")
        divisors = [self._divisors(axis) for axis in "XYZ"]
        by_problem_size = bool(self._problem_size) and (any(divisors) or not grid.items)
        if not by_problem_size:
            grid.require("X", _SIZE)
        global_size, local_size = [], []
        for number, axis in enumerate("XYZ"):
            items, local = self._extent(grid, axis), self._extent(group, axis)
            if by_problem_size:
                items = self._group_count(number, divisors[number] or [local])
            counts_groups = by_problem_size or unit != "OpenCL"
            global_size.append(f"{items} * {local}" if counts_groups else items)
            local_size.append(local)
        return {"global_size": global_size, "local_size": local_size}

    def _extent(self, table: Table, axis: str) -> str:
        return f"int({self._expression(table, axis)})" if axis in table else "1"

    def _divisors(self, axis: str) -> list[Any]:
        given = self._kernel.get(f"GridDiv{axis}", NAMES | list_of("numbers", _SIZE), [])
        return [given] if given and isinstance(given, str) else [*given]

    def _group_count(self, axis: int, divisors: list[Any]) -> str:
        """Kernel Tuner's rule, under which GlobalSize is not used."""
        length = self._expression(self._kernel, "ProblemSize", [*self._problem_size, 1, 1][axis])
        key = f"GridDiv{'XYZ'[axis]}"
        factors = [f"({self._expression(self._kernel, key, each)})" for each in divisors]
        return f"ceil_div(int({length}), int({' * '.join(factors)}))"

    def _argument(self, position: int, table: Table) -> Any:
        stated = table.get("Name", TEXT, "")
        taken = (*self._names, *TAKEN_NAMES)
        is_usable = stated.isidentifier() and stated.isascii() and not keyword.iskeyword(stated)
        name = stated if is_usable and stated not in taken else f"arg{position}"
        self._names.append(name)
        memory = table.require("MemoryType", one_of("Scalar", "Vector", "Local", "Symbol"))
        if memory == "Symbol":
            raise RequestError(
                f"{table.key_of('MemoryType')} is Symbol, which only CUDA has. Pass it as a Vector."
            )
        number, lanes = _type_of(table)
        if memory == "Local":
            return Local(f"int({self._expression(table, 'Size')}) * {number.itemsize * lanes}")
        if memory == "Scalar":
            value = _scalar(table, number, lanes)
            # Integers are usually sizes, which a call must not change.
            is_free = number.kind == "f" and name == stated and name not in RESERVED_NAMES
            return Scalar(name, value) if is_free else value
        role = _ROLES[table.get("AccessType", one_of(*_ROLES), "ReadWrite")]
        length = self._length(table, number.itemsize * lanes)
        shape = (length, lanes) if lanes > 1 else (length,)
        buffer = Buffer(name, role, shape, dtype=number)
        if role != "out" and ("FillType" in table or "FillValue" in table):
            if table.get("FillType") == "BinaryRaw" or self._has_answers:
                self._data[name] = self._values(table, buffer)
            else:
                buffer = replace(buffer, fill=_fill(table, number))
        self._buffers[name] = self._targets[stated or name] = buffer
        return name

    def _length(self, table: Table, itemsize: int) -> int:
        if "Size" not in table and table.get("FillType") == "BinaryRaw":
            return len(self._file(table, np.dtype(f"V{itemsize}")))
        label, text = table.key_of("Size"), self._expression(table, "Size")
        if needs := Scope(self._params).expression(label, text).needs:
            raise RequestError(
                f"{label} changes with {needs[0]}. Give its largest, as in max({needs[0]})."
            )
        length: int = Scope(()).expression(label, f"int({text})")({})
        if not 1 <= length <= MAX_DIMENSION:
            raise RequestError(f"{label} is out of range. Use 1 to {MAX_DIMENSION:,}.")
        return length

    def _file(self, table: Table, dtype: np.dtype[Any]) -> Array:
        path = self._path.parent / table.require("DataSource", PATH).replace("\\", "/")
        self.files.append(path)
        with table.naming("DataSource"):
            return read_raw(path, dtype)

    def _values(self, table: Table, buffer: Buffer) -> Array:
        shape, dtype = extent("", buffer.shape), checked_dtype(buffer.dtype)
        if table.get("FillType") != "BinaryRaw":
            fill = _fill(table, dtype)
            with table.naming():
                return materialised(fill, shape, dtype, {})
        if (values := self._file(table, dtype)).size != math.prod(shape):
            raise RequestError(
                f"{table.key_of('DataSource')} has {values.size:,} values, and {buffer.name} has "
                f"{math.prod(shape):,}. Check its Size and Type."
            )
        return np.array(values, dtype).reshape(shape)

    def _criterion(self) -> dict[str, Any]:
        """The arguments of `Space` that say what is right."""
        outputs = {name: buffer for name, buffer in self._targets.items() if buffer.role != "in"}
        answers, comparisons = {}, {}
        for table in self._references:
            if (target := table.require("TargetName", TEXT)) not in outputs:
                hint = suggestion(target, outputs)
                raise RequestError(
                    f"{table.key_of('TargetName')} names no argument that is written. {hint}"
                )
            name = outputs[target].name
            if self._has_answers:
                answers[name] = self._values(table, outputs[target])
            if "ValidationMethod" in table or "ValidationThreshold" in table:
                comparisons[name] = _comparison(table)
        if not self._references:
            return {}
        names = [name for name, buffer in self._buffers.items() if buffer.role != "in"]
        # Without expected values, the thresholds apply to the first config's outputs.
        reference = Answer(tuple(map(answers.get, names))) if answers else None
        if any(each.is_total for each in comparisons.values()):
            each = tuple(comparisons.get(name, Comparison(atol=_THRESHOLD)) for name in names)
            return {"reference": reference, "verify": Comparisons(each)}
        stated = {
            key: {n: getattr(x, key) for n, x in comparisons.items()} for key in ("rtol", "atol")
        }
        return {"reference": reference, **stated}


def _type_of(table: Table) -> tuple[np.dtype[Any], int]:
    """The type of each number, and how many make one element. A custom type is its bytes."""
    name = table.require("Type", one_of("bool", *_INTEGERS, *_FLOATS, "custom"))
    if name == "custom":
        size = ArgumentType("the bytes of one element", lambda x: WHOLE.fits(x) and 0 < x < 2**20)
        return np.dtype("uint8"), table.require("TypeSize", size)
    return (built_in(name) if name in _FLOATS else None) or (np.dtype(name), 1)


def _comparison(table: Table) -> Comparison:
    method = table.get("ValidationMethod", one_of(*_METHODS))
    threshold = table.get("ValidationThreshold", AMOUNT, _THRESHOLD)
    if method == "SideBySideRelativeComparison":
        return Comparison(rtol=threshold)
    return Comparison(atol=threshold, is_total=method == "AbsoluteDifference")


def _scalar(table: Table, number: np.dtype[Any], lanes: int) -> np.generic:
    table.get("FillType", one_of("Constant"))
    table.require("Type", one_of("bool", *_INTEGERS, *_FLOATS))
    label, given = table.key_of("FillValue"), table.require("FillValue", NUMBER)
    if lanes > 1:
        return typed(label, vector_dtype(number, lanes), [given] * lanes)
    return typed(label, number, given)


def _fill(table: Table, dtype: np.dtype[Any]) -> Uniform | ByIndex:
    scope = Scope(())
    if (kind := table.get("FillType", TEXT, "Constant")) in ("Script", "BinaryHDF"):
        raise RequestError(
            f"{table.key_of('FillType')} is {kind}, which cltune does not "
            f"{'run' if kind == 'Script' else 'read'}. Save the values as a BinaryRaw file."
        )
    table.get("FillType", one_of("Constant", "Random", "Generator", "BinaryRaw"))
    if kind == "Random":
        low, high = (scope.expression("", end) for end in (0, table.get("FillValue", NUMBER, 1)))
        seed = table.get("RandomSeed", WHOLE)
        return Uniform(low, high, dtype.kind != "f", seed and seed % 2**32)
    key, wanted = ("DataSource", TEXT) if kind == "Generator" else ("FillValue", NUMBER)
    return ByIndex.of(table.key_of(key), table.require(key, wanted), scope)
