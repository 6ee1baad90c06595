"""What another tuner's JSON states beside its results: kernel, device, size and unit."""

import re
from collections.abc import Mapping
from typing import Any

from tuner.formats.table import Header, size_text

_SECTIONS = ("metadata", "env", "environment")


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


class Metadata:
    """The tuners agree on the words, but not on their letter case or on where they stand."""

    def __init__(self, header: Mapping[str, Any]) -> None:
        self._stated = {_key(name): value for name, value in header.items()}
        for section in (self._stated.get(name) for name in _SECTIONS):
            if isinstance(section, Mapping):
                self._stated |= {_key(name): value for name, value in section.items()}

    def _text(self, *keys: str) -> str:
        values = (self._stated.get(key) for key in keys)
        return next((text for text in values if text and isinstance(text, str)), "")

    @property
    def unit(self) -> str:
        return self._text("timeunit")

    @property
    def head(self) -> Header:
        return Header(
            space=self._text("kernelname", "kernel", "benchmark"),
            device=self._text("devicename", "device", "gpu"),
            driver=self._text("driverversion", "driver"),
            size=size_text(self._stated.get("problemsize")),
        )


def objective_note(objective: str) -> str:
    return f"It was tuned for {objective}. cltune reads its times, so the winner may differ."
