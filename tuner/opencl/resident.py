"""Test data that stays on the device between trials. Outputs are verified there too."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyopencl as cl

from tuner.errors import CltuneError, MismatchError, VariantError
from tuner.opencl import pilot
from tuner.opencl.program import Images, Objects, Program, device_ms, load_image
from tuner.opencl.timer import Burst
from tuner.space.criterion import Criterion
from tuner.space.dtypes import columns, comparable, has_floats, is_uniform, leaves, scale_floats
from tuner.space.plan import Array, Arrays, BufferPlan, LaunchPlan, Plan
from tuner.space.source import render_own_template
from tuner.trial import GUARD_SIDES

# A multiple of every device's sub-buffer alignment.
GUARD_BYTES = 16384
_SHORT_MS, _SHORT_RUNS = 0.05, 9
# Fill bytes for outputs. NaN alone is not enough: `fmax` ignores it. New memory is often zero.
_LARGE_VALUES = {0x7B: "large values"}
_LEFTOVERS = {**_LARGE_VALUES, 0xFB: "large negative values", 0x00: "zeros"}


class GuardedBuffer:
    """A buffer between two guard bands, which show a write past either end."""

    def __init__(self, queue: cl.CommandQueue, buffer: BufferPlan, number: int) -> None:
        self._queue, self.buffer = queue, buffer
        self.words = -(-buffer.nbytes // 4) + GUARD_BYTES // 2
        self.whole = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, 4 * self.words)
        self._pattern = _pattern(buffer, number)
        self._starts = dict(zip(GUARD_SIDES, (0, GUARD_BYTES + buffer.nbytes), strict=True))
        self.fill(0)
        for start in self._starts.values():
            cl.enqueue_copy(queue, self.whole, self._pattern, dst_offset=start)
        self.inner = self.whole.get_sub_region(GUARD_BYTES, buffer.nbytes)

    def fill(self, byte: int) -> None:
        cl.enqueue_fill_buffer(
            self._queue, self.whole, np.full(1, byte, np.uint8), GUARD_BYTES, self.buffer.nbytes
        )

    def write(self, array: Array) -> None:
        cl.enqueue_copy(self._queue, self.whole, array, dst_offset=GUARD_BYTES)

    def restore(self, original: cl.Buffer) -> None:
        """Restores the data from a copy of `whole`. Damage to the guard bands stays visible."""
        cl.enqueue_copy(
            self._queue,
            self.whole,
            original,
            src_offset=GUARD_BYTES,
            dst_offset=GUARD_BYTES,
            byte_count=self.buffer.nbytes,
        )

    def read(self) -> Array:
        array = np.empty(self.buffer.shape, self.buffer.dtype)
        cl.enqueue_copy(self._queue, array, self.whole, src_offset=GUARD_BYTES)
        return array

    def breach(self) -> str:
        """Returns a message if the kernel wrote into a guard band, or ""."""
        band = np.empty_like(self._pattern)
        for side, start in self._starts.items():
            cl.enqueue_copy(self._queue, band, self.whole, src_offset=start)
            if not np.array_equal(band, self._pattern):
                return f"The kernel wrote {side} of {self.buffer.name}."
        return ""


def _pattern(buffer: BufferPlan, number: int) -> Array:
    """The contents of a guard band. They differ between buffers, so a copied band is noticed."""
    dtype = comparable(buffer.dtype)
    if dtype.kind != "f":
        return np.full(GUARD_BYTES, (0xA5 + 7 * number) % 256, np.uint8)
    # A signalling NaN makes any result that reads it NaN, and any arithmetic changes its bits.
    infinity = np.full(GUARD_BYTES // dtype.itemsize, np.inf, dtype).view(f"u{dtype.itemsize}")
    return np.asarray(infinity + (1 + number % 255)).view(np.uint8)


def check_source(buffers: Sequence[BufferPlan]) -> str:
    """The kernels with which `ResidentData` checks these buffers."""
    outputs = (buffer for buffer in buffers if buffer.is_output and is_uniform(buffer.dtype))
    dtypes = dict.fromkeys(comparable(buffer.dtype) for buffer in outputs)
    return render_own_template("checks/verify.cl.mako", dtypes=dtypes)


class ResidentData:
    """One worker's copy of the test data.

    An output of one number type is compared on the device, and comes to the host only if it fails.
    """

    def __init__(
        self,
        queue: cl.CommandQueue,
        kernels: Mapping[str, cl.Kernel],
        buffers: Sequence[BufferPlan],
        inputs: Arrays,
        criterion: Criterion,
    ) -> None:
        self._queue, self._criterion = queue, criterion
        bounds = criterion.bounds
        self._bounds = {b.name: bounds[b.name] for b in buffers if b.name in bounds}
        self._compared = [b.name for b in buffers if b.is_output and criterion.covers(b.name)]
        self._kernels = kernels
        self._flag = self._upload(np.zeros(1, np.int32))
        self._guarded = {
            b.name: GuardedBuffer(queue, b, number) for number, b in enumerate(buffers)
        }
        self._changes_inputs = any(buffer.role == "inout" for buffer in buffers)
        self._scratch: dict[BufferPlan, GuardedBuffer] = {}
        self._images = Images(queue)
        self._bursts: dict[str, Burst] = {}
        self._originals: dict[str, cl.Buffer] = {}
        for name, array in inputs.items():
            whole = self._guarded[name].whole
            self._guarded[name].write(array)
            self._originals[name] = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, whole.size)
            cl.enqueue_copy(queue, self._originals[name], whole)
        self._low: dict[str, cl.Buffer] = {}
        self._high: dict[str, cl.Buffer] = {}
        for name, own in self._bounds.items():
            self._low[name], self._high[name] = self._upload(own.low), self._upload(own.high)
        self._test_the_checks()

    def _test_the_checks(self) -> None:
        for name in self._bounds:
            self._poison(name)
            if not self._is_outside(name):
                raise CltuneError(
                    f"No value of {name} would count as wrong. Give a smaller rtol or atol."
                )
        self._restore()
        self._damage()

    def ping(self) -> None:
        """Runs a harmless kernel, which raises if the context is lost."""
        self._flagged("differs", 1, self._flag, self._flag)

    def require_in_time(self, program: Program, plan: Plan, limit: float) -> None:
        """Raises if parts of a grid show that the whole would take `limit` seconds."""

        def seconds_of(number: int, part: LaunchPlan) -> float:
            self._poison_scratch(plan)
            objects = self._objects(plan)
            self._restore()
            if number:
                # Of a group, only the first repetition runs.
                once = (replace(launch, group_repeat=None) for launch in plan.launches[:number])
                earlier = replace(plan, launches=tuple(once))
                program.enqueue(self._queue, earlier, objects)
            self._queue.finish()
            program.run(self._queue, replace(plan, launches=(part,)), objects)
            return program.wall_ms / 1e3

        pilot.require_in_time(plan, limit, seconds_of)

    def verify(self, program: Program, plan: Plan, heartbeat: Callable[[], None]) -> None:
        """Fills the outputs with wrong values, runs the plan, and raises unless all is right."""
        self._poison_scratch(plan)
        for name in self._compared:
            if self._guarded[name].buffer.role == "out":
                self._poison(name)
        self._spoil_images(plan)
        self.run(program, plan)
        has_excused_values, criterion = self.check(), self._criterion
        if criterion.needs_all_values and (has_excused_values or criterion.verifier):
            # The poison could pass for an excused value.
            self.capture(program, plan, heartbeat)
        elif criterion.verifier:
            # The verifier must not be content with values that the kernel never wrote.
            self._verify_leftovers(program, plan, _LARGE_VALUES, heartbeat)

    def verify_repeat(self, program: Program, plan: Plan) -> None:
        """Runs again on outputs that hold the right answer, as in an application's second call."""
        self.run(program, plan)
        self.check("When the outputs held the answer already: ")

    def verify_reuse(
        self, program: Program, plan: Plan, scalable: Arrays, heartbeat: Callable[[], None]
    ) -> None:
        """Runs on buffers as earlier calls could leave them. `scalable` inputs may be halved."""
        self._poison_scratch(plan)
        self._verify_leftovers(program, plan, _LEFTOVERS, heartbeat)
        self.verify_repeat(program, plan)
        if self._scratch and scalable:
            heartbeat()
            self._poison_scratch(plan)
            self._restore()
            for name, array in scalable.items():
                self._guarded[name].write(_halved(array))
            program.run(self._queue, plan, self._objects(plan))
            heartbeat()
            for name in scalable:
                self._guarded[name].restore(self._originals[name])
            self.run(program, plan)
            self.check("After a call on other data: ")

    def _verify_leftovers(
        self, program: Program, plan: Plan, fills: Mapping[int, str], heartbeat: Callable[[], None]
    ) -> None:
        for byte, held in fills.items():
            heartbeat()
            has_pure_outputs = self._fill_outputs(byte, plan)
            self.run(program, plan)
            self.check(f"When the outputs held {held}: ")
            if not has_pure_outputs:
                break
        heartbeat()

    def _fill_outputs(self, byte: int, plan: Plan) -> bool:
        """Fills the pure outputs with a byte. Returns False if all outputs are also inputs."""
        outputs = [guarded for guarded in self._guarded.values() if guarded.buffer.role == "out"]
        for guarded in outputs:
            guarded.fill(byte)
        self._spoil_images(plan)
        return bool(outputs)

    def _spoil_images(self, plan: Plan) -> None:
        """A written image would otherwise still hold the pixels of an earlier variant."""
        for image in plan.images:
            if not image.loads:
                load_image(self._queue, image, self._objects(plan))

    def run(self, program: Program, plan: Plan) -> float:
        """Runs the plan once, and returns its time by the device's events."""
        objects = self._objects(plan)
        self._restore()
        self._queue.finish()
        return program.run(self._queue, plan, objects)

    def wall_ms_on(self, program: Program, plan: Plan, name: str, memory: object) -> float:
        """Runs the plan with other memory for one buffer, and times that by the wall clock."""
        objects = {**self._objects(plan), name: memory}
        self._restore()
        self._queue.finish()
        program.run(self._queue, plan, objects)
        return program.wall_ms

    def sample_ms(self, program: Program, plan: Plan) -> float:
        """Times a run by its events. One short run varies by half, so it takes several."""
        first_ms = self.run(program, plan)
        if first_ms > _SHORT_MS or self._changes_inputs:
            return first_ms
        objects = self._objects(plan)
        runs = [program.enqueue(self._queue, plan, objects) for _ in range(_SHORT_RUNS)]
        cl.wait_for_events([event for events in runs for event in events])
        return statistics.median(map(device_ms, runs)) or first_ms

    def burst_ms(self, program: Program, plan: Plan) -> float:
        """Times a run by the wall clock. Afterwards the outputs are as after a single run."""
        launch = partial(program.enqueue, self._queue, plan, self._objects(plan))
        burst = self._bursts.setdefault(plan.key, Burst(self._queue))
        if not self._changes_inputs:
            return burst.ms(launch)
        ms = burst.ms(launch, self._restore)
        self.run(program, plan)
        return ms

    def steady_ms(self, program: Program, plan: Plan) -> float:
        """Keeps the device busy for a moment, and returns the wall time of one run."""
        if self._changes_inputs:
            self.run(program, plan)
            return program.wall_ms
        return self.burst_ms(program, plan)

    def _objects(self, plan: Plan) -> Objects:
        self._allocate_scratch(plan)
        buffers = {guarded.buffer.name: guarded.inner for guarded in self._all_guarded()}
        return self._images.added_to(plan, buffers)

    def _all_guarded(self) -> list[GuardedBuffer]:
        return [*self._guarded.values(), *self._scratch.values()]

    def check(self, when: str = "") -> bool:
        """Raises unless the last run wrote the right outputs and nothing else.

        Returns whether `mismatches` has excused some values.
        """
        if damage := self._damage():
            raise VariantError("wrong", damage, tainted=True)
        criterion = self._criterion
        doubtful = (x for x in self._compared if x not in self._bounds or self._is_outside(x))
        outputs = {name: self._guarded[name].read() for name in doubtful}
        if outputs and (error := criterion.error(outputs)):
            raise MismatchError("wrong", f"{when}{error}")
        # If only the device found a value out of bounds, a kernel overwrote the bounds there.
        if any(self._bounds[name].holds(outputs[name]) for name in self._bounds.keys() & outputs):
            message = "The reference on the device was overwritten."
            raise VariantError("crash", message, tainted=True)
        return bool(criterion.allowance.share) and not criterion.holds(outputs)

    def capture(self, program: Program, plan: Plan, heartbeat: Callable[[], None]) -> Arrays:
        """Returns the plan's outputs, for use as the reference. Raises if some are unwritten."""
        fills = (0x55, 0xFF) if self._criterion.needs_all_values else (0,)
        runs = []
        for byte in fills:
            heartbeat()
            self._poison_scratch(plan)
            self._fill_outputs(byte, plan)
            self.run(program, plan)
            self.check()
            runs.append({n: g.read() for n, g in self._guarded.items() if g.buffer.is_output})
        first, last = columns(runs[0]), columns(runs[-1])
        for name, column in last.items():
            word = f"u{comparable(column.dtype).itemsize}"
            before, after = (run[name].reshape(-1).view(word) for run in (first, last))
            all_ff = np.iinfo(word).max
            all_55 = all_ff // 3
            # Atomics can make two runs differ. Only a value that equals the fill is unwritten.
            followed_fill = (before != after) & ((before == all_55) | (after == all_ff))
            if unwritten := np.count_nonzero(followed_fill):
                raise VariantError(
                    "wrong",
                    f"{unwritten:,} values of {name} were left unwritten. First check the global "
                    "size: it may be too small, or have its axes swapped. Only if the kernel is "
                    f'meant to keep or add to old values, give {name} role = "inout" '
                    "(in Python, tuner.InOut).",
                )
        return runs[-1]

    def _allocate_scratch(self, plan: Plan) -> None:
        self._scratch = {
            buffer: self._scratch.get(buffer) or GuardedBuffer(self._queue, buffer, 100 + number)
            for number, buffer in enumerate(plan.buffers)
            if buffer.role == "scratch"
        }

    def _poison_scratch(self, plan: Plan) -> None:
        self._allocate_scratch(plan)
        for guarded in self._scratch.values():
            guarded.fill(0 if guarded.buffer.zeroed else 0xFF)

    def _restore(self) -> None:
        for name, original in self._originals.items():
            if self._guarded[name].buffer.role == "inout":
                self._guarded[name].restore(original)

    def _damage(self) -> str:
        """Returns a message if the last run wrote where it may not, or ""."""
        for guarded in self._all_guarded():
            if breach := guarded.breach():
                return breach
            if guarded.buffer.zeroed and guarded.read().view(np.uint8).any():
                return f"The kernel did not leave {guarded.buffer.name} zeroed."
            if guarded.buffer.role == "in":
                original = self._originals[guarded.buffer.name]
                if self._flagged("differs", guarded.words, guarded.whole, original):
                    return f"The kernel wrote into the input {guarded.buffer.name}."
        return ""

    def _poison(self, name: str) -> None:
        """Fills an output with values that would count as wrong."""
        guarded = self._guarded[name]
        if name in self._bounds:
            high = self._bounds[name].high
            self._launch(f"poison_{high.dtype.name}", high.size, guarded.inner, self._high[name])
        else:
            array = np.empty(guarded.buffer.shape, guarded.buffer.dtype)
            self._criterion.poison(name, array)
            guarded.write(array)

    def _is_outside(self, name: str) -> bool:
        """Whether the device finds a value of an output outside its bounds."""
        high, values = self._bounds[name].high, self._guarded[name].inner
        kernel = f"outside_{high.dtype.name}"
        return self._flagged(kernel, high.size, values, self._low[name], self._high[name])

    def _flagged(self, kernel: str, count: int, *memory: cl.Buffer) -> bool:
        flag = np.zeros(1, np.int32)
        cl.enqueue_copy(self._queue, self._flag, flag)
        self._launch(kernel, count, *memory, self._flag)
        cl.enqueue_copy(self._queue, flag, self._flag)
        return bool(flag[0])

    def _launch(self, name: str, count: int, *memory: cl.Buffer) -> None:
        kernel, device = self._kernels[name], self._queue.device
        most = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
        group = min(256, most, device.max_work_item_sizes[0])
        kernel.set_args(*memory, np.uint64(count))
        cl.enqueue_nd_range_kernel(self._queue, kernel, (-(-count // group) * group,), (group,))

    def _upload(self, array: Array) -> cl.Buffer:
        memory = cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, array.nbytes)
        cl.enqueue_copy(self._queue, memory, array)
        return memory


def _halved(array: Array) -> Array:
    """Integers are halved only if the array has no floats. Beside those, they may be indices."""
    half = array.copy()
    if has_floats(half):
        scale_floats(half, 0.5)
    else:
        for _, view in leaves(half):
            view.view(comparable(view.dtype))[...] >>= 1
    return half
