"""The Python line and the commands that use what a search has found."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tuner.errors import RequestError
from tuner.frontends.registry import by_name
from tuner.hardware.device import Device
from tuner.objective import Objective
from tuner.space.layout import call_keywords, output_dims
from tuner.space.size import Named, Size
from tuner.space.space import BaseSpace
from tuner.system import shell


@dataclass(frozen=True)
class Usage:
    space: BaseSpace
    size: Size
    # Two devices share each call.
    devices: Sequence[Device]
    objective: Objective
    db: Path | None
    is_a_range: bool

    def rows(self) -> list[tuple[str, str]]:
        rows = [("In Python", self.python())]
        # A command needs the space's name or file, and a header runs on one device.
        if self.space.origin and len(self.devices) == 1:
            rows.append(("In C", self._export("c", "h")))
            if self.space.rewriter and not self.is_a_range:
                rows.append(("Source", self._export("cl", "cl")))
        return rows

    def python(self) -> str:
        space = self.space
        name = space.origin or (space.name if by_name(space.name) is space else "")
        arguments = [repr(name) if name else "result.space", f"device={self._selector!r}"]
        if self.objective != "call":
            arguments.append(f"objective={self.objective!r}")
        if self.db is not None:
            arguments.append(f"db={str(self.db)!r}")
        inputs = [buffer.name for buffer in space.inputs]
        return f"tuner.load({', '.join(arguments)})({', '.join(inputs + self._keywords())})"

    @property
    def _selector(self) -> str:
        # A cluster's numbers and kinds mean nothing on the machine that has the device.
        return "+".join(device.id if device.workers else device.selector for device in self.devices)

    def _keywords(self) -> list[str]:
        """What a call must be told, because its arrays do not show it."""
        space, size = self.space, self.size
        inputs = [buffer.name for buffer in space.inputs]
        keywords = [
            f"{name}={space.scalar_defaults[name]!s}"
            for name, scalar in space.scalars.items()
            if not scalar.optional
        ]
        for name, value in size.optional.items():
            # A call sees the types of its inputs.
            is_seen = name.removesuffix("_dtype") in inputs
            if space.is_a_line and name == "axis" and "batch" in size.optional:
                # The array is a stack of matrices.
                keywords.append(f"axis={value + 1}")
            elif name in call_keywords(space):
                keywords.append(f"{name}={value}")
            elif isinstance(size.defaults[name], Named) and not is_seen:
                keywords.append(f"{name}={size.spelling(name)!r}")
        if not self._arrays_show_the_size():
            keywords.append(f"size={size.spelt!r}")
        return keywords

    def _arrays_show_the_size(self) -> bool:
        space, size = self.space, self.size
        if space.arrange:
            return not output_dims(space)
        plans = (space.buffer_plan(buffer, size.context) for buffer in space.inputs)
        arrays = {x.name: np.broadcast_to(np.empty((), x.dtype), x.shape) for x in plans}
        try:
            shown = space.size(None, size.dtype, arrays).values
        except RequestError:
            return False
        choices = (name for name, default in size.defaults.items() if isinstance(default, Named))
        return all(shown[name] == size.values[name] for name in shown.keys() - choices)

    def _export(self, format: str, suffix: str) -> str:
        space = self.space
        size = "" if space.has_fixed_size else self.size.short
        # The plain name may well be that of the user's own file.
        stem = re.sub(r"\W", "_", space.name)
        return shell.cltune(
            "export",
            space=space.origin,
            device=self._selector,
            size="any" if self.is_a_range else size,
            dtype=self.size.dtype if len(space.dtypes) > 1 else "",
            objective="" if self.objective == "call" else self.objective,
            db=self.db,
            format="" if format == "c" else format,
            out=f"{stem}_tuned.{suffix}",
        )
