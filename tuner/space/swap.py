"""Lets two buffers trade places between repetitions, and still end in the same one for any count.

The repetitions write in turn to the buffer that keeps the result and to another one. The count's
parity decides which comes first. Before that, copies put the starting values where they are needed.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from tuner.errors import RequestError, suggestion
from tuner.expr.formula import Formula
from tuner.expr.symbols import typed
from tuner.space.declarations import Buffer
from tuner.space.plan import BufferPlan, Choice, ImagePlan, LaunchPlan, buffer_name, spelt_count
from tuner.space.source import origin_mark, render_own_template

_WORDS = {1: "uchar", 2: "ushort", 4: "uint"}
# A grid that is a multiple of this lets the driver choose a good work-group.
_GRID_STEP = 256
COPY_KERNELS = tuple(f"cltune_copy_{word}" for word in _WORDS.values())
_ALWAYS, _NONE, _ODD, _EVEN = "1", "({}) == 0", "({}) % 2 == 1", "({}) % 2 == 0"


@cache
def copy_kernels() -> str:
    """A kernel copies between any two kinds of memory, which no one OpenCL command does."""
    kernels = render_own_template("runtime/copy.cl.mako", words=_WORDS.values())
    return f"\n{origin_mark('copy.cl', 1)}{kernels}"


class SwapRule:
    """A repetition reads `source` and writes `target`. The next one reads what it wrote."""

    def __init__(self, pair: Sequence[str], buffers: Mapping[str, Buffer]) -> None:
        for name in pair:
            if name not in buffers:
                raise RequestError(
                    f"swap names {name!r}, which is no buffer. {suggestion(name, buffers)}"
                )
            if buffers[name].zeroed:
                raise RequestError(
                    f"swap names {name}, which must stay zeroed. Use another buffer."
                )
        self.source, self.target = source, target = pair
        roles = buffers[source].role, buffers[target].role
        if roles[1] == "in":
            raise RequestError(
                f"swap would write the input {target}. Name the buffer that the kernel reads "
                "first, and the one that it writes second."
            )
        spare = f"{target}_spare"
        while spare in buffers:
            spare += "_"
        # The last repetition writes the first of these. An input is never written.
        self._turns = [target, spare if roles[0] == "in" else source]
        # Each copy has a destination, an origin, and the counts for which it is made.
        self._copies = [(target, source, _EVEN)]
        if roles[1] == "scratch" and roles[0] in ("out", "inout"):
            self._turns, self._copies = [source, target], [(target, source, _ALWAYS)]
        elif roles == ("in", "out"):
            self._turns, self._copies = [target, spare, source], [(target, source, _NONE)]
        elif roles[1] != "out":
            # The kernel may read its target or write only a part, so both keep their values.
            last = (spare, source, _ODD) if roles[0] == "in" else (source, spare, _EVEN)
            self._copies = [(spare, target, _EVEN), *self._copies, last]
        self.spare = spare

    def copies(self, repeat: int | Formula, like: BufferPlan) -> list[LaunchPlan]:
        """The launches that go before the first repetition."""
        count, names = spelt_count(repeat)
        copies = []
        for to, origin, condition in self._copies:
            times = Formula(f"int({condition.format(count)})", names)
            copies.append(_copy(to, origin, like, times if names else times({})))
        return [copy for copy in copies if copy.repeat != 0]

    def choices(self, repeat: int | Formula, counter: str) -> dict[str, Choice]:
        """What takes the place of each of the two buffers. `counter` numbers the repetitions."""
        count, names = spelt_count(repeat)
        read, written = f"(({count}) - {counter}) % 2", f"(({count}) - 1 - {counter}) % 2"
        if len(self._turns) > 2:
            read = f"{read} if {counter} else 2"
        return {
            self.source: Choice(tuple(self._turns), Formula(read, (*names, counter))),
            self.target: Choice(tuple(self._turns[:2]), Formula(written, (*names, counter))),
        }

    def checked_buffer(self, buffer_of: Callable[[str], BufferPlan]) -> BufferPlan:
        """Returns one of the two buffers, which must be alike."""
        source, target = buffer_of(self.source), buffer_of(self.target)
        if (source.shape, source.dtype) != (target.shape, target.dtype):
            raise RequestError(
                f"swap needs two buffers of one shape and dtype. {source.name} is {source.dtype} "
                f"{source.shape}, and {target.name} is {target.dtype} {target.shape}."
            )
        return source


def with_choices(launch: LaunchPlan, choices: Mapping[str, Choice]) -> LaunchPlan:
    return replace(launch, args=tuple(chosen(argument, choices) for argument in launch.args))


def chosen(argument: Any, choices: Mapping[str, Choice]) -> Any:
    """The choice that takes the place of a swapped buffer or image. Other arguments stay."""
    choice = choices.get(buffer_name(argument) or "")
    if choice and isinstance(argument, ImagePlan):
        images = (replace(argument, name=str(name)) for name in choice.options)
        return Choice(tuple(images), choice.index)
    return choice or argument


def _copy(to: str, origin: str, like: BufferPlan, times: int | Formula) -> LaunchPlan:
    word = math.gcd(max(_WORDS), like.dtype.itemsize)
    count = like.nbytes // word
    grid = (count + -count % _GRID_STEP,)
    return LaunchPlan(
        f"cltune_copy_{_WORDS[word]}", (to, origin, typed(np.uint64, count)), grid, None, times
    )
