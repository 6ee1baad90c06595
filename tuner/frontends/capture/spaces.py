"""Makes ordinary spaces of a recorded kernel: one to search, and some to check a launch with."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tuner.errors import RequestError, VariantError
from tuner.frontends.capture.recording import (
    BUFFER_TYPE,
    TRACKED_ARGUMENTS,
    Launches,
    Memory,
    Origin,
    Recording,
    Sample,
)
from tuner.frontends.capture.signature import (
    BYTE,
    LeftAloneError,
    Parameter,
    all_signatures,
    signature_of,
    with_offset_arguments,
)
from tuner.frontends.space import Space
from tuner.hardware.device import Device
from tuner.measure.driver_queries import compiler_macros
from tuner.rewriting.kernel import NameSupply
from tuner.rewriting.launches import LONGEST_AXIS
from tuner.rewriting.rewriter import Rewriter
from tuner.rewriting.rewrites import AXES, REWRITES
from tuner.space.declarations import TAKEN_NAMES, Buffer, Image, Launch, Local, Sampler
from tuner.space.plan import Array, Role, digest
from tuner.space.reference import Answer
from tuner.space.source import split_options

_DIMENSIONS = tuple(f"global_{letter}" for letter in AXES)
_REORDERING_SUMS = ("vector_loop", "split_sum")
_NOISE = 1 / 8

# OpenCL's numbers for what an image or a sampler can be.
_IMAGE_RANKS = {0x10F1: 2, 0x10F2: 3}
_CHANNELS = {0x10B0: 1, 0x10B2: 2, 0x10B5: 4}
_NORMALIZED_TYPES = {0x10D0: "i1", 0x10D1: "i2", 0x10D2: "u1", 0x10D3: "u2"}
_CHANNEL_TYPES = {
    **_NORMALIZED_TYPES,
    **dict(enumerate(["i1", "i2", "i4", "u1", "u2", "u4", "f2", "f4"], 0x10D7)),
}
_ADDRESSING = dict(
    enumerate(["none", "clamp_to_edge", "clamp", "repeat", "mirrored_repeat"], 0x1130)
)
_FILTERS = {0x1140: "nearest", 0x1141: "linear"}


@dataclass(frozen=True)
class _Use:
    """What a launch does with one memory, through all the arguments that name it."""

    dtype: np.dtype[Any]
    is_read: bool
    is_written: bool


class RecordedKernel:
    """Raises `LeftAloneError` if its launches cannot be replayed on the device."""

    def __init__(self, recording: Recording, launches: Launches, device: Device) -> None:
        self.launches, self.device = launches, device
        self.name = recording.space_name(launches)
        _require_a_source(launches)
        self._source, self.options = recording.source(launches)
        settings = _compiler_settings(self._source, self.options, device)
        self._option_words = settings[0]
        self.signature = signature_of(launches.kernel, self._source, *settings)
        self.samples = recording.samples(launches)
        self._most_bytes = recording.most_bytes
        self._require_replayable()
        if self.has_offset:
            rank = len(self.sample.offset)
            self._source = with_offset_arguments(launches.kernel, rank, self._source, *settings)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self.signature.parameters

    @cached_property
    def sample(self) -> Sample:
        """The one to tune on: the last of those whose launch changed the most buffers."""
        if not self.samples:
            raise LeftAloneError(
                f"no launch was kept with its data. It may need over {self._most_bytes / 2**30:.3g}"
                " GiB, which --disk raises, or it always waits for a user event"
            )
        for sample in self.samples:
            self._require_plain(sample)

        def changes(sample: Sample) -> int:
            return sum(each.before is not each.after for each in sample.memories.values())

        return max(reversed(self.samples), key=changes)

    def _require_replayable(self) -> None:
        if self.signature.uses_its_group and self.launches.local_size is None:
            raise LeftAloneError("it uses its work-group, whose size the driver chooses")
        if not any(use.is_written for use in self._uses(self.sample).values()):
            raise LeftAloneError("it writes no buffer")

    def _require_plain(self, sample: Sample) -> None:
        if len(sample.arguments) != len(self.parameters):
            raise LeftAloneError("its source has other arguments on this device")
        steps = self.launches.local_size or [1] * len(sample.global_size)
        if any(length % step for length, step in zip(sample.global_size, steps, strict=True)):
            raise LeftAloneError("its last work-group is smaller than the others")
        if max(sample.global_size) + max(sample.offset) > LONGEST_AXIS:
            raise LeftAloneError(f"an axis of its grid has over {LONGEST_AXIS:,} work-items")
        for at, parameter in enumerate(self.parameters):
            argument = sample.arguments[at]
            if parameter.is_memory and not argument.memory and any(argument.value or b""):
                raise LeftAloneError(f"{parameter.name} is shared with another API, such as OpenGL")
            if argument.memory and not parameter.is_memory:
                raise LeftAloneError(f"{parameter.name} has a type that cltune cannot replay")
        for at, memory in sample.memories.items():
            for other in memory.overlaps:
                pair = self.parameters[other], self.parameters[at]
                if memory.alias != at or any(each.is_written for each in pair):
                    raise LeftAloneError(f"{pair[0].name} and {pair[1].name} overlap in part")
            is_image = memory.type != BUFFER_TYPE
            if is_image and not _is_a_plain_image(memory):
                raise LeftAloneError(
                    f"{self.parameters[at].name} is an image that cltune cannot replay. It takes "
                    "2-D and 3-D images of the orders R, RG and RGBA, with no packed channels"
                )

    @property
    def has_offset(self) -> bool:
        return any(self.sample.offset)

    @cached_property
    def constants(self) -> dict[int, bytes]:
        """The integer arguments that were the same in each launch, by their positions."""
        found = {}
        for at, parameter in enumerate(self.parameters[:TRACKED_ARGUMENTS]):
            value = self.sample.arguments[at].value
            if parameter.integer is not None and at not in self.launches.varying and value:
                found[at] = value
        return found

    def _uses(self, sample: Sample) -> dict[int, _Use]:
        """By the first argument that names each memory."""
        uses = {}
        for at, memory in sample.memories.items():
            aliases = [self.parameters[n] for n, x in sample.memories.items() if x.alias == at]
            if aliases:
                numbers = {number for each in aliases for number in each.numbers}
                uses[at] = _Use(
                    dtype=_dtype_of(memory, numbers),
                    is_read=any(each.is_read for each in aliases),
                    is_written=any(each.is_written for each in aliases),
                )
        return uses

    @property
    def writes_only_floats(self) -> bool:
        """Only then may a variant's outputs differ by rounding."""
        written = (use.dtype for use in self._uses(self.sample).values() if use.is_written)
        return not self.signature.reinterprets and all(dtype.kind == "f" for dtype in written)

    def varied_sample(self) -> Sample | None:
        """`sample` with a little noise on its floats and pixels. None if that shows nothing."""
        if self.signature.reinterprets or not self.signature.has_floats:
            return None
        sample, rng = self.sample, np.random.default_rng(0)
        arguments = [*sample.arguments]
        for at, use in self._uses(sample).items():
            memory, numbers = sample.memories[at], self.parameters[at].numbers
            # Wider integers and the bytes of a struct may be indices.
            is_a_number = use.dtype.kind == "f" or numbers <= {BYTE}
            if use.is_read and is_a_number:
                noisy = _with_noise(memory.before.view(use.dtype), rng).view(BYTE)
                arguments[at] = replace(arguments[at], memory=replace(memory, before=noisy))
        return replace(sample, arguments=(*arguments,))

    @cached_property
    def buffer_names(self) -> list[str]:
        """For each argument, its name in a space."""
        supply = NameSupply([*TAKEN_NAMES, *_DIMENSIONS, "None", "iteration"])
        plain = (each.name if each.name.isascii() else "buffer" for each in self.parameters)
        return [supply.new(name.replace("$", "_")) for name in plain]

    def to_search(self, is_exact: bool, overwrites: bool) -> Space:
        """With `is_exact`, a variant must give the same bits. For `overwrites`, see `to_check`."""
        rewrites = [*REWRITES]
        # On test data of whole numbers, a sum in another order would give the same bits too.
        if is_exact and self.signature.has_floats_in_a_loop:
            rewrites = [name for name in rewrites if name not in _REORDERING_SUMS]
        space = self._space(self.sample, rewrites, is_exact, overwrites, is_answered=False)
        if not isinstance(space.rewriter, Rewriter):
            cause = " ".join(space.notes).partition(": ")[2].rstrip(".")
            raise LeftAloneError(f"no rewrite applies. {cause}")
        space.rewriter.keeps_bits = is_exact
        return space

    def to_check(
        self, sample: Sample, is_exact: bool, overwrites: bool = False, is_answered: bool = False
    ) -> Space:
        """A space with only the kernel as written.

        With `is_answered`, the program's own outputs count as right, and otherwise the kernel's.
        With `overwrites`, the kernel must fill each buffer that it only writes.
        """
        return self._space(sample, False, is_exact, overwrites, is_answered)

    def _space(
        self,
        sample: Sample,
        rewrites: list[str] | bool,
        is_exact: bool,
        overwrites: bool,
        is_answered: bool,
    ) -> Space:
        buffers, arrays, answers = [], {}, []
        for at, use in self._uses(sample).items():
            name, memory, dtype = self.buffer_names[at], sample.memories[at], use.dtype
            role: Role = "inout" if use.is_written else "in"
            if overwrites and use.is_written and not use.is_read:
                role = "out"
            # As floats, 0 would equal -0, and any two tiny numbers would count as equal.
            if is_exact and use.is_written and memory.type == BUFFER_TYPE:
                dtype = BYTE
            arrays[name] = _shaped(memory, memory.before, dtype)
            buffers.append(Buffer(name, role, arrays[name].shape, dtype=dtype))
            if use.is_written:
                answers.append(_shaped(memory, memory.after, dtype))

        dims = dict(zip(_DIMENSIONS, sample.global_size, strict=False))
        args = [self._argument(sample, at) for at in range(len(self.parameters))]
        if self.has_offset:
            args += [np.void(np.int32(offset).tobytes()) for offset in sample.offset]
        launch = Launch(
            self.launches.kernel,
            args=args,
            global_size=[*dims],
            local_size=self.launches.local_size,
        )
        dtypes = [use.dtype for use in self._uses(sample).values()]
        space = Space(
            self.name,
            source=self._source + "\n",
            options=self._option_words,
            rewrite=rewrites,
            dims=dims,
            dtypes=dtypes[:1],
            buffers=buffers,
            launches=[launch],
            reference=Answer((*answers,)) if is_answered else None,
            rtol=0 if is_exact else None,
            atol=0 if is_exact else None,
        )
        # The same on each device, although the source may have had one device's macros expanded.
        space.fingerprint = digest(self.launches.source_key, self.has_offset, sorted(space.params))
        if self.signature.reinterprets:
            # Its bytes may be indices, so a test must not change them.
            space.valid_values = "unknown"
        space.use_test_data(arrays)
        return space

    def _argument(self, sample: Sample, at: int) -> Any:
        parameter, argument = self.parameters[at], sample.arguments[at]
        if parameter.is_local:
            return Local(argument.size)
        if argument.sampler:
            normalized, addressing, filtering = argument.sampler
            modes = {"filter": _FILTERS[filtering], "normalized": bool(normalized)}
            return Sampler(_ADDRESSING[addressing], **modes)  # type: ignore[arg-type]
        if memory := argument.memory:
            name = self.buffer_names[memory.alias]
            return name if memory.type == BUFFER_TYPE else _image(name, parameter, memory)
        if parameter.is_memory or argument.value is None:
            return None
        if at in self.constants:
            return np.frombuffer(argument.value, f"u{argument.size}")[0]
        # No rewrite makes a constant of plain bytes.
        return np.void(argument.value)


@np.errstate(all="ignore")
def _with_noise(numbers: Array, rng: np.random.Generator) -> Array:
    """Each number moves a little towards zero, so it stays in the range that the kernel expects."""
    if numbers.dtype.kind == "f":
        return np.asarray(numbers * rng.uniform(1 - _NOISE, 1, numbers.size), numbers.dtype)
    return np.asarray(np.ceil(numbers * rng.uniform(1 - _NOISE, 1, numbers.size)), numbers.dtype)


def turns_floats_into_integers(recording: Recording, device: Device) -> bool:
    """Whether any kernel of the program's sources may do that. One that cannot be read may."""
    for launches in {each.source_key: each for each in recording.kernels}.values():
        if not launches.source_key:
            return True
        source, options = recording.source(launches)
        try:
            signatures = all_signatures(source, *_compiler_settings(source, options, device))
        except LeftAloneError:
            return True
        if any(each.turns_floats_into_integers for each in signatures):
            return True
    return False


def _compiler_settings(
    source: str, options: str, device: Device
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The words of the options, and the macros that the device's compiler defines."""
    try:
        return split_options(options)[0], compiler_macros(device, source)
    except (RequestError, VariantError) as error:
        raise LeftAloneError(f"cltune cannot read it. {error}".rstrip(".")) from None


def _require_a_source(launches: Launches) -> None:
    if not launches.is_plain:
        raise LeftAloneError("it gets shared virtual memory, or arguments by a vendor's function")
    if launches.source_key:
        return
    if launches.origin == Origin.BINARY:
        raise LeftAloneError(
            "the program loads it as a binary. If that is a cache, delete it and record again"
        )
    if launches.origin == Origin.SOURCE:
        raise LeftAloneError(
            "it is not clear which files its source includes, as when a macro names one"
        )
    raise LeftAloneError("it comes from SPIR-V, from the driver, or from several linked programs")


def _is_a_plain_image(image: Memory) -> bool:
    order, channel_type = image.format
    return image.type in _IMAGE_RANKS and order in _CHANNELS and channel_type in _CHANNEL_TYPES


def _dtype_of(memory: Memory, numbers: set[np.dtype[Any]]) -> np.dtype[Any]:
    """Bytes stand for a mix of types, as in most structs."""
    if memory.type != BUFFER_TYPE:
        return np.dtype(_CHANNEL_TYPES[memory.format[1]])
    number, *others = numbers
    return BYTE if others or memory.before.size % number.itemsize else number


def _shaped(memory: Memory, data: Array, dtype: np.dtype[Any]) -> Array:
    if memory.type == BUFFER_TYPE:
        return data.view(dtype)
    lengths = memory.shape[: _IMAGE_RANKS[memory.type]]
    return data.view(dtype).reshape(*reversed(lengths), _CHANNELS[memory.format[0]])


def _image(name: str, parameter: Parameter, memory: Memory) -> Image:
    access: Any = "read"
    if parameter.is_written:
        access = "read_write" if parameter.is_read else "write"
    normalized = memory.format[1] in _NORMALIZED_TYPES
    return Image(name, access=access, channel_axis=True, normalized=normalized)
