"""Expressions on vectors that mean in each lane what the expression on numbers means.

OpenCL's vectors have other rules than its numbers: a true comparison is -1, small integers are not
promoted, and types do not mix. So this spells out each conversion that C would make.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, TypeVar

from pycparser import c_ast

from tuner.clc import built_ins
from tuner.clc.built_ins import Signature
from tuner.clc.editing import call, cast
from tuner.clc.tree import Node
from tuner.clc.types import BOOL, INT, Dtype, signed
from tuner.hardware.device import Device
from tuner.space.c_types import c_number
from tuner.space.plan import digest
from tuner.space.source import render_own_template
from tuner.system import cache

# Each of these is an instruction or a few, and no library call that a driver could get wrong.
_SIMPLE = ("min", "max", "abs", "fabs", "copysign")
_LANE_WISE = built_ins.ON_FLOATS | built_ins.ON_INTEGERS | built_ins.WITH_AN_INT
_LANE_WISE |= {*built_ins.FLOAT_TESTS, *_SIMPLE, "ilogb"}

T = TypeVar("T")
# Raise it when the test of functions changes, so that old verdicts do not count.
_TEST_VERSION = 1
# For each file of the cache, the numbers of lanes with which its function has passed.
_passed: dict[str, Sequence[int]] = {}
_lock = threading.Lock()


class Vector(NamedTuple):
    node: Node
    dtype: Dtype
    # Whether it is the result of a comparison, with -1 in its true lanes. In C it is an int.
    is_mask: bool = False


def is_lane_wise(function: str) -> bool:
    return function in _LANE_WISE or bool(built_ins.CONVERSION.fullmatch(function))


class Lanes:
    """Makes vectors of one width. Of OpenCL's functions, only the `trusted` ones get vectors."""

    def __init__(self, count: int, trusted: Collection[Signature]) -> None:
        self.count, self._trusted = count, trusted
        # The code of each function that the vectors need, after those that it calls.
        self.functions: dict[str, str] = {}
        # The functions of OpenCL's that would get vectors, if they were trusted.
        self.wanted: set[Signature] = set()

    def type_name(self, dtype: Dtype) -> str:
        return f"{c_number(dtype)}{self.count}"

    def broadcast(self, node: Node, dtype: Dtype) -> Vector:
        # A vector of `true` would have -1 in its lanes.
        value = cast("uchar", node) if dtype == BOOL else node
        return Vector(cast(self.type_name(dtype), c_ast.ExprList([value])), dtype)

    def of_each(self, nodes: Iterable[Node], dtype: Dtype) -> Vector:
        return Vector(cast(self.type_name(dtype), c_ast.ExprList([*nodes])), dtype)

    def constant(self, value: int, dtype: Dtype) -> Vector:
        return Vector(cast(self.type_name(dtype), c_ast.Constant("int", str(value))), dtype)

    def counting(self, step: int, dtype: Dtype) -> Vector:
        values = (c_ast.Constant("int", str(lane * step)) for lane in range(self.count))
        return self.of_each(values, dtype)

    def converted(self, dtype: Dtype, value: Vector) -> Vector:
        if dtype == BOOL and value.dtype != BOOL:
            value = self.mask(value)
        if value.is_mask:
            value = Vector(c_ast.UnaryOp("-", value.node), value.dtype)
        if c_number(value.dtype) == c_number(dtype):
            return value._replace(dtype=dtype)
        return Vector(call("CONVERT", value.node, c_ast.ID(self.type_name(dtype))), dtype)

    def mask(self, value: Vector, like: Dtype | None = None) -> Vector:
        """Whether each lane is true, in integers as wide as `like`."""
        if not value.is_mask:
            zero = self.constant(0, value.dtype)
            value = Vector(c_ast.BinaryOp("!=", value.node, zero.node), signed(value.dtype))
        wanted = value.dtype if like is None else signed(like)
        mask = self.converted(wanted, value._replace(is_mask=False))
        if wanted.itemsize == 8 and value.dtype != wanted:
            # Rusticl 22 loses the upper half of a mask that is widened to 64 bits.
            return self.mask(mask)
        return mask._replace(is_mask=True)

    def negated(self, value: Vector) -> Vector:
        mask = self.mask(value)
        return mask._replace(node=c_ast.UnaryOp("~", mask.node))

    def logical(self, op: str, left: Vector, right: Vector) -> Vector:
        mask = self.mask(left)
        return mask._replace(node=c_ast.BinaryOp(op, mask.node, self.mask(right, mask.dtype).node))

    def choice(self, test: Vector, yes: Vector, no: Vector) -> Vector:
        mask = self.mask(test, yes.dtype)
        return Vector(c_ast.TernaryOp(mask.node, yes.node, no.node), yes.dtype)

    def in_any(self, value: Vector) -> Node:
        return call(self.helper("any", INT), self.mask(value, INT).node)

    def in_all(self, value: Vector) -> Node:
        return call(self.helper("all", INT), self.mask(value, INT).node)

    def built_in(self, name: str, arguments: list[Vector], result: Dtype) -> Vector:
        signature = Signature.of(name, [each.dtype for each in arguments], result)
        given = [each.node for each in arguments]
        if name not in _SIMPLE and not name.startswith("as_"):
            self.wanted.add(signature)
            if signature not in self._trusted:
                guarded = signature.guarded
                used = guarded if guarded and guarded in self._trusted else signature
                name, definition = used.stand_in(self.count)
                self.functions[name] = definition
                return Vector(call(name, *given), result)
        node = call(signature.vector_name(self.count), *given)
        if name in built_ins.FLOAT_TESTS:
            return Vector(node, signed(arguments[0].dtype), is_mask=True)
        return Vector(node, result)

    def helper(
        self,
        job: str,
        dtype: Dtype,
        space: str = "",
        index: Dtype = INT,
        stride: int = 1,
        channel: int = 0,
    ) -> str:
        """The name of one of the functions in vector_helpers.mako."""
        pattern = "" if stride == 1 else f"every{stride}_from{channel}".replace("-", "_minus")
        name = "_".join(filter(None, ["cltune", job, pattern, space, self.type_name(dtype)]))
        if index != INT:
            name += f"_by_{c_number(index)}"
        if job == "gather":
            self.helper("all", INT)
        if name not in self.functions:
            self.functions[name] = render_own_template(
                "rewriting/vector_helpers.mako",
                job=job,
                name=name,
                space=space,
                element=c_number(dtype),
                index=self.type_name(index),
                itemsize=dtype.itemsize,
                lanes=self.count,
                stride=stride,
                channel=channel,
            )
        return name


# In PoCL 3.1, one huge value in a vector makes `sin` wrong in the other lanes. So each
# function must pass a test before it gets vectors. The cache keeps each driver's results.


def with_trusted_functions(
    device: Device | None, count: int, vectorise: Callable[[Lanes], T], keeps_bits: bool = False
) -> tuple[T, dict[str, str]]:
    """What `vectorise` gives, and the code that this calls. A first run tells what to test."""
    lanes = Lanes(count, trusted=())
    result = vectorise(lanes)
    wanted = {x for x in lanes.wanted if not (keeps_bits and x.name in built_ins.INEXACT)}
    if device and (trusted := _trusted_functions(device, wanted, count)):
        lanes = Lanes(count, trusted)
        result = vectorise(lanes)
    return result, lanes.functions


def _trusted_functions(device: Device, wanted: Collection[Signature], lanes: int) -> set[Signature]:
    """Those that have passed, and the guarded forms that have passed in place of others."""
    passed = _that_passed(device, wanted, lanes)
    guarded = [each.guarded for each in wanted if each not in passed and each.guarded]
    return passed | _that_passed(device, guarded, lanes)


def _that_passed(device: Device, wanted: Collection[Signature], lanes: int) -> set[Signature]:
    """Tests those that have no verdict yet, if the device is on this machine."""
    entries = {
        each: f"vector_functions/{each.name}-{digest(device.model, each, _TEST_VERSION)}"
        for each in sorted(wanted)
    }
    with _lock:
        for entry in {*entries.values()} - _passed.keys():
            if isinstance(stored := cache.read_json(entry), list):
                _passed[entry] = stored
        untested = {each: entry for each, entry in entries.items() if entry not in _passed}
        if untested and device.is_here:
            _test(device, untested)
    return {each for each, entry in entries.items() if lanes in _passed.get(entry, ())}


def _test(device: Device, entries: dict[Signature, str]) -> None:
    # Imported here, because an export needs no OpenCL library.
    from tuner.measure.driver_queries import try_vector_functions

    verdicts = try_vector_functions(device, [*entries])
    for entry, verdict in zip(entries.values(), verdicts, strict=True):
        _passed[entry] = verdict.lanes
        if verdict.is_final:
            cache.write_json(entry, verdict.lanes)
