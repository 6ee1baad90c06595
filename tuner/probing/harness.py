"""What the experiments share inside a worker: memory, kernels, timing and result checks."""

import time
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
from tuner.opencl.memory import STRATEGIES, Memory
from tuner.opencl.program import Program
from tuner.space.plan import Argument, Array, BufferPlan, LaunchPlan, Plan, Role
from tuner.space.source import NUMPY_ALIGNMENT
from tuner.system import machine

MIB = 2**20
WIDTHS = (1, 2, 4, 8, 16)
LINE_WORDS, LINES_PER_ITEM = 32, 8
_WORDS_PER_ITEM = 64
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


class Harness:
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
        self._programs: dict[str, Program] = {}

    @cached_property
    def _templates(self) -> Any:
        searched = [str(folders.TEMPLATES / name) for name in ("probes", "kernels")]
        return TemplateLookup(searched, strict_undefined=True)

    def program(self, template: str, **values: Any) -> Program:
        source = self._templates.get_template(f"{template}.cl.mako").render(**values)
        if source not in self._programs:
            self._programs[source] = Program(self.queue, plan_of([], source=source))
        return self._programs[source]

    def memory(
        self, count: int, dtype: DTypeLike = "u4", strategy: str = "copy", role: Role = "inout"
    ) -> Memory:
        memory = STRATEGIES[strategy](self.queue, BufferPlan("", role, (count,), np.dtype(dtype)))
        memory.prepare()
        return memory

    def launch(
        self, program: Program, kernel: str, args: Sequence[Any], grid: int, group: int
    ) -> float:
        """Runs a kernel, waits, and returns its time in ms. An `int` is passed as `uint`."""
        self._heartbeat()
        plan, objects = bound(kernel, args, grid, group)
        ms = program.run(self.queue, plan, objects)
        return program.wall_ms if self.by_wall_clock else ms

    def timer_of(
        self, program: Program, kernel: str, args: Sequence[Any], grid: int, group: int
    ) -> Callable[[], float]:
        """Returns a function that times the kernel. With a bad event timer, it times a burst."""
        if not self.by_wall_clock:
            return partial(self.launch, program, kernel, args, grid, group)
        enqueue = partial(program.enqueue, self.queue, *bound(kernel, args, grid, group))
        return partial(timer.Burst(self.queue).ms, enqueue)

    def least_ms(self, run: Callable[[], float]) -> float:
        """Takes the fastest run. Noise only adds time, and the first run also compiles."""
        return min(run() for _ in range(1 + self.repeats))

    def calibrated(self, run: Callable[[int], float], least: int, most: int) -> tuple[int, float]:
        """Finds a number of rounds, a power of two, that takes some ms. Returns it and its time."""
        rounds, wanted_ms = least, 5 if self.quick and not self.by_wall_clock else 20
        run(rounds)
        while rounds < most and (ms := run(rounds)) < wanted_ms:
            rounds = min(rounds * (8 if 8 * ms < wanted_ms else 2), most)
        return rounds, self.least_ms(lambda: run(rounds))


def plan_of(
    launches: Sequence[LaunchPlan],
    buffers: Sequence[BufferPlan] = (),
    strategy: str = "copy",
    source: str = "",
) -> Plan:
    return Plan(source, (), tuple(launches), tuple(buffers), strategy, strategy, NUMPY_ALIGNMENT)


def bound(kernel: str, args: Sequence[Any], grid: int, group: int) -> tuple[Plan, dict[str, Any]]:
    objects = {str(n): x.argument for n, x in enumerate(args) if isinstance(x, Memory)}
    arguments: list[Argument] = [
        str(n) if isinstance(x, Memory) else np.uint32(x) if type(x) is int else x
        for n, x in enumerate(args)
    ]
    return plan_of([LaunchPlan(kernel, tuple(arguments), (grid,), (group,))]), objects


def contents(memory: Memory) -> Array:
    array = np.empty(memory.buffer.shape, memory.buffer.dtype)
    memory.download(array)
    return array


def wall_ms(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1e3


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


class PatternKernels:
    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        # Large groups even on a CPU, where starting a small group takes longer than running it.
        self.group = min(256, harness.device.max_group_size)
        self.program = harness.program(
            "memory",
            lanes=4 if harness.group > 1 else 16,
            words_per_item=_WORDS_PER_ITEM,
            widths=WIDTHS,
            line_words=LINE_WORDS,
            lines_per_item=LINES_PER_ITEM,
        )

    def read_ms(
        self, memory: Memory, total: int, blame: str = "read_all", timed: bool = True
    ) -> float:
        harness, items = self._harness, memory.buffer.count // _WORDS_PER_ITEM
        sums = harness.memory(items)
        launch = (self.program, "read_all", [memory, sums], items, self.group)
        ms = harness.least_ms(harness.timer_of(*launch)) if timed else harness.launch(*launch)
        require_right(contents(sums).sum(dtype=np.uint64) == total, blame)
        return ms

    def check(self, memory: Memory, total: int, blame: str) -> None:
        self.read_ms(memory, total, blame, timed=False)

    def writer(self, memory: Memory, seed: int) -> Callable[[], float]:
        items = memory.buffer.count // _WORDS_PER_ITEM
        return self._harness.timer_of(self.program, "write_all", [memory, seed], items, self.group)

    def write_ms(self, memory: Memory, seed: int) -> float:
        ms = self._harness.least_ms(self.writer(memory, seed))
        self.check(memory, pattern_sum(memory.buffer.count, seed), "write_all")
        return ms

    def touch(self, source: Memory, target: Memory) -> float:
        return self._harness.launch(self.program, "touch", [source, target], 1, 1)
