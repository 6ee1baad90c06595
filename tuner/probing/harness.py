"""What the experiments share inside a worker: memory, kernels, timing and result checks."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from mako.lookup import TemplateLookup
from numpy.typing import DTypeLike

from tuner import folders
from tuner.errors import VariantError
from tuner.hardware.device import Device
from tuner.opencl import timer
from tuner.opencl.program import Program
from tuner.opencl.strategies import STRATEGIES, Memory
from tuner.space.plan import Argument, Array, BufferPlan, LaunchPlan, Plan, Role
from tuner.space.source import NUMPY_ALIGNMENT
from tuner.system import machine

MIB = 2**20
WIDTHS = (1, 2, 4, 8, 16)
LINE_WORDS, LINES_PER_ITEM = 32, 8
LOCAL_READS = 32
_WORDS_PER_ITEM = 64
# The pattern in a buffer is each word's index modulo this, plus a seed.
PERIOD = 2**16


def buffer_bytes(device: Device, quick: bool) -> int:
    """Returns a power of two that is well above the cache sizes, if memory and time allow."""
    # Keep a minimum, because NVIDIA reports a smaller cache than its L2.
    least, cache = (128 if quick else 256) * MIB, max(device.cache, machine.last_level_cache())
    wanted = max(least, (2 if quick else 4) * cache)
    # A few cores of a big server report its whole cache, and would need minutes for that size.
    affordable = least * min(max(machine.cores() // 4, 1), 4)
    room = min(
        affordable, device.max_buffer, device.global_memory // 8, machine.physical_memory() // 16
    )
    return 1 << min((wanted - 1).bit_length(), room.bit_length() - 1)


class BoundLaunch:
    """One kernel with its arguments and its grid. An `int` is passed as `uint`."""

    def __init__(self, kernel: str, args: Sequence[Any], grid: int = 1, group: int = 1) -> None:
        self.objects: dict[str, Any] = {}
        arguments: list[Argument] = []
        for position, value in enumerate(args):
            if isinstance(value, Memory):
                self.objects[str(position)] = value.argument
                arguments.append(str(position))
            else:
                arguments.append(np.uint32(value) if type(value) is int else value)
        self.plan = plan_of([LaunchPlan(kernel, tuple(arguments), (grid,), (group,))])


class Harness:
    """Builds and times the probe's kernels on one device."""

    def __init__(
        self, queue: Any, heartbeat: Callable[[], None], device: Device, quick: bool
    ) -> None:
        self.queue, self._heartbeat, self.device, self.quick = queue, heartbeat, device, quick
        self.by_wall_clock = bool(device.timer_fault)
        timer.assume(queue, device.timer_fault)
        self.nbytes = buffer_bytes(device, quick)
        self.repeats = 3 if quick else 7
        is_cpu = device.kind == "cpu"
        # A CPU runs a group on one core, and a GPU needs thousands of work-items in flight.
        self.group = 1 if is_cpu else min(256, device.max_group_size)
        self.grid = device.compute_units * self.group * (64 if is_cpu else 16)
        # For whole passes, even on a CPU: starting a small group takes longer than running it.
        self._large_group = min(256, device.max_group_size)
        self.local_lanes = min(16, max(4, device.vector_width))
        searched = [str(folders.TEMPLATES / name) for name in ("probes", "kernels")]
        self._templates = TemplateLookup(searched, strict_undefined=True)

    def program(self, template: str, **values: Any) -> Program:
        source = self._templates.get_template(f"{template}.cl.mako").render(**values)
        return Program(self.queue, plan_of([], source=source))

    @cached_property
    def memory_program(self) -> Program:
        """The kernels that move words."""
        return self.program(
            "memory",
            lanes=4 if self._large_group > 1 else 16,
            words_per_item=_WORDS_PER_ITEM,
            widths=WIDTHS,
            line_words=LINE_WORDS,
            lines_per_item=LINES_PER_ITEM,
        )

    @cached_property
    def units_program(self) -> Program:
        """The kernels for local memory and atomics."""
        lanes = self.local_lanes
        return self.program("shared_units", group=self.group, lanes=lanes, reads=LOCAL_READS)

    def memory(
        self, count: int, dtype: DTypeLike = "u4", strategy: str = "copy", role: Role = "inout"
    ) -> Memory:
        memory = STRATEGIES[strategy](self.queue, BufferPlan("", role, (count,), np.dtype(dtype)))
        memory.prepare()
        return memory

    def run_ms(self, program: Program, launch: BoundLaunch) -> float:
        """Runs a kernel once, waits, and returns its time."""
        self._heartbeat()
        ms = program.run(self.queue, launch.plan, launch.objects)
        return program.wall_ms if self.by_wall_clock else ms

    def timer_of(self, launch: BoundLaunch) -> Callable[[], float]:
        """Returns a function that times a memory kernel. With a bad timer, it times bursts."""
        program = self.memory_program
        if not self.by_wall_clock:
            return partial(self.run_ms, program, launch)
        enqueue = partial(program.enqueue, self.queue, launch.plan, launch.objects)
        return partial(timer.Burst(self.queue).ms, enqueue)

    def least_ms(self, run: Callable[[], float]) -> float:
        """Takes the fastest run. Noise only adds time, and the first run also compiles."""
        return min(run() for _ in range(1 + self.repeats))

    def least_wall_ms(self, work: Callable[..., object], *arguments: object) -> float:
        return self.least_ms(partial(timer.wall_ms, work, *arguments))

    def calibrated(
        self,
        program: Program,
        kernel: str,
        args: Sequence[Any],
        least: int,
        most: int,
        reset: Callable[[], object] | None = None,
    ) -> tuple[int, float]:
        """Finds a number of rounds, a power of two, that takes some ms. Returns it and its time.

        The kernel runs on the whole grid, and gets the number of rounds as its last argument.
        """

        def run(rounds: int) -> float:
            if reset:
                reset()
            return self.run_ms(program, BoundLaunch(kernel, [*args, rounds], self.grid, self.group))

        rounds, wanted_ms = least, 5 if self.quick and not self.by_wall_clock else 20
        run(rounds)
        while rounds < most and (ms := run(rounds)) < wanted_ms:
            rounds = min(rounds * (8 if 8 * ms < wanted_ms else 2), most)
        return rounds, self.least_ms(partial(run, rounds))

    def read_ms(
        self, memory: Memory, total: int, blamed: str = "read_all", timed: bool = True
    ) -> float:
        """Times a kernel that reads all words. Unless they add up to `total`, it raises."""
        items = memory.buffer.count // _WORDS_PER_ITEM
        sums = self.memory(items)
        launch = BoundLaunch("read_all", [memory, sums], items, self._large_group)
        if timed:
            ms = self.least_ms(self.timer_of(launch))
        else:
            ms = self.run_ms(self.memory_program, launch)
        require_right(sum_of(sums) == total, blamed)
        return ms

    def check_sum(self, memory: Memory, total: int, written_by: str) -> None:
        self.read_ms(memory, total, written_by, timed=False)

    def writer(self, memory: Memory, seed: int) -> Callable[[], float]:
        """Returns a function that writes the pattern, and times that."""
        items = memory.buffer.count // _WORDS_PER_ITEM
        return self.timer_of(BoundLaunch("write_all", [memory, seed], items, self._large_group))

    def write_ms(self, memory: Memory, seed: int) -> float:
        ms = self.least_ms(self.writer(memory, seed))
        self.check_sum(memory, pattern_sum(memory.buffer.count, seed), "write_all")
        return ms

    def touch(self, source: Memory, target: Memory) -> None:
        """Runs a kernel that reads one word, adds 1, and writes it."""
        self.run_ms(self.memory_program, BoundLaunch("touch", [source, target]))

    def release(self, *memories: Memory) -> None:
        self.queue.finish()
        for memory in memories:
            memory.release()


def plan_of(
    launches: Sequence[LaunchPlan],
    buffers: Sequence[BufferPlan] = (),
    strategy: str = "copy",
    source: str = "",
) -> Plan:
    return Plan(source, (), tuple(launches), tuple(buffers), strategy, strategy, NUMPY_ALIGNMENT)


def contents(memory: Memory) -> Array:
    array = np.empty(memory.buffer.shape, memory.buffer.dtype)
    memory.download(array)
    return array


def sum_of(memory: Memory) -> int:
    return int(contents(memory).sum(dtype=np.uint64))


def per_second(amount: float, ms: float) -> float:
    """Returns billions per second."""
    return rounded(amount / ms / 1e6)


def rounded(figure: float) -> float:
    return float(f"{figure:.4g}")


def require_right(right: object, kernel: str) -> None:
    if not right:
        raise VariantError("wrong", f"The kernel {kernel} gave a wrong result.")


def pattern_sum(count: int, seed: int, step: int = 1) -> int:
    """The sum of every `step`th word of the pattern."""
    return count // PERIOD * sum(range(0, PERIOD, step)) + count // step * seed
