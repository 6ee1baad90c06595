"""Lets two buffers of a repeated launch trade places, and still end in the same one for any count.

The repetitions write in turn to the buffer that keeps the result and to another one. The count's
parity decides which comes first. Before that, copies put the starting values where they are needed.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from tuner.errors import RequestError, suggestion
from tuner.expr.formula import ITERATION, Formula
from tuner.expr.symbols import typed
from tuner.space.declarations import Buffer
from tuner.space.plan import Argument, BufferPlan, Choice, ImagePlan, LaunchPlan, buffer_name
from tuner.space.source import origin_mark, render_own_template

_WORDS = {1: "uchar", 2: "ushort", 4: "uint"}
# A grid that is a multiple of this lets the driver choose a good work-group.
_GRID_STEP = 256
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

    def applied(
        self, launch: LaunchPlan, buffer_of: Callable[[str], BufferPlan]
    ) -> tuple[list[LaunchPlan], LaunchPlan]:
        """Returns the copies, and the launch with a choice of buffers in place of the pair."""
        source, target = buffer_of(self.source), buffer_of(self.target)
        if (source.shape, source.dtype) != (target.shape, target.dtype):
            raise RequestError(
                f"swap needs two buffers of one shape and dtype. {source.name} is {source.dtype} "
                f"{source.shape}, and {target.name} is {target.dtype} {target.shape}."
            )
        if missing := {self.source, self.target} - set(map(buffer_name, launch.args)):
            raise RequestError(f"swap names {min(missing)}, which {launch.kernel} is not given.")
        repeat = launch.repeat
        count, names = (repeat.text, repeat.names) if isinstance(repeat, Formula) else (repeat, ())
        read, written = f"(({count}) - {ITERATION}) % 2", f"(({count}) - 1 - {ITERATION}) % 2"
        if len(self._turns) > 2:
            read = f"{read} if {ITERATION} else 2"
        turns = {self.source: (read, self._turns), self.target: (written, self._turns[:2])}

        def chosen(argument: Argument) -> Argument:
            if not isinstance(argument, str | ImagePlan) or buffer_name(argument) not in turns:
                return argument
            index, among = turns[str(buffer_name(argument))]
            options = (n if isinstance(argument, str) else replace(argument, name=n) for n in among)
            return Choice(tuple(options), Formula(index, (*names, ITERATION)))

        copies = []
        for to, origin, condition in self._copies:
            times = Formula(f"int({condition.format(count)})", names)
            copies.append(_copy(to, origin, source, times if names else times({})))
        needed = [copy for copy in copies if copy.repeat != 0]
        return needed, replace(launch, args=tuple(map(chosen, launch.args)))


def _copy(to: str, origin: str, like: BufferPlan, times: int | Formula) -> LaunchPlan:
    word = math.gcd(max(_WORDS), like.dtype.itemsize)
    count = like.nbytes // word
    grid = (count + -count % _GRID_STEP,)
    return LaunchPlan(
        f"cltune_copy_{_WORDS[word]}", (to, origin, typed(np.uint64, count)), grid, None, times
    )
