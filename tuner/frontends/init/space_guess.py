"""Joins the guesses for several kernels into one space. Equal names mean equal things."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from tuner.clc.tree import Node
from tuner.expr.expression import Scope
from tuner.expr.formula import ITERATION
from tuner.frontends.init.kernel_file import KernelFile
from tuner.frontends.init.kernel_guess import GROUP_SIDE, Entry, KernelGuess

Shape = list[str | int]
# The names of an integer argument that is likely to be the number of the time step.
_COUNTER = re.compile(r"iteration_?|iter|(time_?)?step|t", re.I)
_STEPS = 10
# The bound on a flat subscript may be loose by this ratio, as for `y * width + width / 2`.
_LOOSE = 1.001


class SpaceGuess:
    """All that the file says. Its public attributes go into space.toml.mako."""

    def __init__(self, file: KernelFile, kernels: Sequence[Node]) -> None:
        guesses = [KernelGuess(file, kernel, is_alone=len(kernels) == 1) for kernel in kernels]
        self._is_alone = len(guesses) == 1
        self.params: dict[str, Entry] = {}
        self.structs: dict[str, dict[str, str]] = {}
        self.buffers: dict[str, Entry] = {}
        self.scalars: dict[str, Entry] = {}
        self.constraints: list[str] = []
        # The buffers whose shapes no kernel's subscripts have told.
        self._guessed: set[str] = set()

        aliases = _aliases(guesses)
        self.dims = _lengths(guesses, aliases)
        # A counter looks like a dimension if it is a subscript, as in `trace[step]`.
        self._counters = [] if self._is_alone else _counters_among(self.dims, guesses)
        # For each kernel, its arguments that get the number of the step.
        self.counted: dict[str, list[str]] = defaultdict(list)
        for guess in guesses:
            self._add_parameters(guess, aliases[guess])
        self.launches = [self._launch(guess, aliases[guess]) for guess in guesses]
        self.switches = [name for name in guesses[0].switches if name not in self.params]
        self.any_size = not self._guessed or all(guess.any_size for guess in guesses)
        # The scalar or the dimension that tells how often several launches repeat.
        self.repeat = "" if self._is_alone else self._free("steps")
        if self._counters:
            self._size_by_the_steps()
        elif self.repeat:
            count = {"dtype": "int32", "default": _STEPS}
            self.scalars[self.repeat] = Entry(count, "How often the launches repeat in one call.")

    def _size_by_the_steps(self) -> None:
        """A buffer with a value for each step makes their count a dimension."""
        self.dims = {name: n for name, n in self.dims.items() if name not in self._counters}
        self.dims[self.repeat] = _STEPS
        last = dict.fromkeys(self._counters, f"{self.repeat} - 1")
        for name, (entry, comment) in self.buffers.items():
            shape = _replaced(entry["shape"], last)
            if shape != entry["shape"]:
                shape = [self.repeat if x == f"({self.repeat} - 1) + 1" else x for x in shape]
                role = "in" if entry["role"] == "in" else "inout"
                self.buffers[name] = Entry({**entry, "role": role, "shape": shape}, comment)

    def _free(self, name: str) -> str:
        while name in (*self.params, *self.dims, *self.buffers, *self.scalars):
            name += "_"
        return name

    def _add_parameters(self, guess: KernelGuess, aliases: Mapping[str, str]) -> None:
        for name, entry in guess.params.items():
            if name not in self.params or entry.comment == GROUP_SIDE:
                self.params[name] = entry
        self.structs |= guess.structs
        constraints = _replaced(guess.constraints, aliases)
        self.constraints = list(dict.fromkeys([*self.constraints, *constraints]))
        for name in self.dims:
            if f"{name} % 2 == 1" in self.constraints:
                self.dims[name] |= 1

    def _launch(self, guess: KernelGuess, aliases: Mapping[str, str]) -> dict[str, Any]:
        """Adds the kernel's buffers and scalars, and returns the keys of its launch."""
        args: list[Any] = []
        for argument in guess.args:
            if isinstance(argument, dict) and "image" in argument:
                args.append({**argument, "image": self._buffer(guess, argument["image"], aliases)})
            elif isinstance(argument, dict):
                args.append(argument)
            else:
                args.append(self._argument(guess, argument, aliases))
        return {
            "kernel": guess.kernel_name,
            "args": args,
            "global_size": _replaced(guess.global_size, aliases),
            "local_size": guess.local_size,
        }

    def _argument(self, guess: KernelGuess, argument: str, aliases: Mapping[str, str]) -> Any:
        if argument in guess.buffers:
            return self._buffer(guess, argument, aliases)
        if argument in self._counters:
            self.counted[guess.kernel_name].append(argument)
            return ITERATION
        if argument in guess.scalars:
            return self._scalar(guess, argument)
        (size,) = _replaced([argument], aliases)
        return f"int32({aliases[argument]})" if size.startswith("(") else size

    def _scalar(self, guess: KernelGuess, name: str) -> str:
        entry = guess.scalars[name]
        dtype = entry.value["dtype"]
        is_whole = bool(re.fullmatch(r"u?int\d+", dtype))
        if is_whole and not self._is_alone and (name in self.dims or _COUNTER.fullmatch(name)):
            number = name if name in self.dims else ITERATION
            if number == ITERATION:
                self.counted[guess.kernel_name].append(name)
            return number if dtype == "int32" else f"{dtype}({number})"
        name = self._shared_name(guess, name, self.scalars, dtype)
        self.scalars.setdefault(name, entry)
        return name

    def _shared_name(
        self, guess: KernelGuess, name: str, entries: Mapping[str, Entry], dtype: str
    ) -> str:
        """The name itself, unless something of another kind or type has it."""
        is_shared = name in entries and entries[name].value["dtype"] == dtype
        if is_shared or self._free(name) == name:
            return name
        return self._free(f"{guess.kernel_name}_{name}")

    def _buffer(self, guess: KernelGuess, own_name: str, aliases: Mapping[str, str]) -> str:
        own, is_a_guess = guess.buffers[own_name], own_name in guess.guessed
        name = self._shared_name(guess, own_name, self.buffers, own.value["dtype"])
        role, shape = own.value["role"], _replaced(own.value["shape"], aliases)
        if name not in self.buffers:
            self.buffers[name] = Entry({**own.value, "shape": shape}, own.comment)
            if is_a_guess:
                self._guessed.add(name)
            return name

        known, comment = self.buffers[name]
        if name in self._guessed and not is_a_guess:
            self._guessed.remove(name)
            comment = own.comment
        elif is_a_guess and name not in self._guessed:
            shape = known["shape"]
        else:
            shape = _covering(known["shape"], shape, self.dims)
        # The first kernel that uses a buffer decides, unless it only reads or writes just a part.
        stays_in = known["role"] == role == "in"
        stays_out = known["role"] == "out" and shape == known["shape"]
        role = known["role"] if stays_in or stays_out else "inout"
        self.buffers[name] = Entry({**known, "role": role, "shape": shape}, comment)
        return name


def _counters_among(dims: Mapping[str, int], guesses: Sequence[KernelGuess]) -> list[str]:
    in_grids = {word for guess in guesses for word in re.findall(r"\w+", str(guess.global_size))}
    return [name for name in dims if _COUNTER.fullmatch(name) and name not in in_grids]


def _aliases(guesses: Sequence[KernelGuess]) -> dict[KernelGuess, dict[str, str]]:
    """For each kernel, its dimensions that a shared buffer shows to be those of another kernel."""
    found: dict[KernelGuess, dict[str, str]] = {}
    shapes: dict[tuple[str, str], Shape] = {}
    dims: set[str] = set()
    # The kernels with the most axes, and with their own names for those, set the names.
    for guess in sorted(guesses, key=lambda x: (bool(x.made_up), -len(x.global_size))):
        aliases = found[guess] = {}
        told = {
            (name, entry.value["dtype"]): entry.value["shape"]
            for name, entry in guess.buffers.items()
            if name not in guess.guessed
        }
        for key in (key for key in told if key in shapes):
            known = [_product(shapes[key])] if len(told[key]) == 1 else shapes[key]
            if len(known) == len(told[key]):
                for axis, length in zip(told[key], known, strict=True):
                    if axis in guess.dims and axis not in dims:
                        aliases.setdefault(axis, str(length))
        dims.update(name for name in guess.dims if name not in aliases)
        for key, shape in told.items():
            shapes.setdefault(key, _replaced(shape, aliases))
    return found


def _lengths(
    guesses: Sequence[KernelGuess], aliases: Mapping[KernelGuess, Mapping[str, str]]
) -> dict[str, int]:
    """Of the kernels that use a dimension, those with the most axes decide. The shortest wins."""
    offers = defaultdict(list)
    for guess in guesses:
        for name, length in guess.dims.items():
            if name not in aliases[guess]:
                offers[name].append((-len(guess.global_size), length))
    return {name: min(own)[1] for name, own in offers.items()}


def _replaced(expressions: Sequence[Any], aliases: Mapping[str, str]) -> list[Any]:
    def meaning(word: re.Match[str]) -> str:
        return _bracketed(aliases.get(word[0], word[0]))

    return [re.sub(r"\w+", meaning, x) if isinstance(x, str) else x for x in expressions]


def _bracketed(expression: str | int) -> str:
    text = str(expression)
    return text if re.fullmatch(r"\w+|\([^()]*\)", text) else f"({text})"


def _product(shape: Shape) -> str | int:
    return shape[0] if len(shape) == 1 else " * ".join(map(_bracketed, shape))


def _covering(one: Shape, other: Shape, dims: Mapping[str, int]) -> Shape:
    """A shape that is large enough for the subscripts of both."""
    if len(one) != len(other):
        flatter, in_rows = sorted([one, other], key=len)
        lengths = [Scope(dims).expression("a shape", shape) for shape in (flatter, in_rows)]
        needed, held = (math.prod(each(dims)) for each in lengths)
        if set(lengths[0].needs) <= set(lengths[1].needs) and needed <= _LOOSE * held:
            return in_rows
        one, other = [_product(one)], [_product(other)]
    return [a if a == b else f"max({a}, {b})" for a, b in zip(one, other, strict=True)]
