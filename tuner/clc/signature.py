"""One of OpenCL's functions at given types, and how to call it with vectors."""

import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from tuner.clc.built_ins import ON_FLOATS
from tuner.clc.types import Dtype
from tuner.space.c_types import c_number
from tuner.space.source import render_own_template


class Signature(NamedTuple):
    """A function of OpenCL's, with the names of its types on numbers."""

    name: str
    parameters: tuple[str, ...]
    result: str
    # Whether its vectors get only plain values, as vector_function.mako arranges.
    is_guarded: bool = False

    @classmethod
    def of(cls, name: str, parameters: Sequence[Dtype], result: Dtype) -> Self:
        return cls(name, tuple(map(c_number, parameters)), c_number(result))

    @property
    def guarded(self) -> Self | None:
        is_on_floats = self.name in ON_FLOATS and {*self.parameters} == {self.result}
        return self._replace(is_guarded=True) if is_on_floats else None

    def stand_in(self, lanes: int) -> tuple[str, str]:
        """The name and the code of a function of vectors that does not rely on the driver's."""
        name = "_".join(["cltune_safe", self.name, *self.parameters, str(lanes)])
        values = {"name": name, "function": self, "lanes": lanes}
        return name, render_own_template("kernels/vector_function.mako", **values)

    def vector_name(self, lanes: int) -> str:
        return re.sub(r"^((convert|as)_[a-z]+)", rf"\g<1>{lanes}", self.name)
