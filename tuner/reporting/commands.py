"""The commands that a comparison or a report suggests, complete enough to be run as they are."""

import os
from dataclasses import dataclass

from tuner.space.space import Space
from tuner.store.database import PathLike
from tuner.store.records import StoredDevice, StoredSearch
from tuner.system import shell


@dataclass(frozen=True)
class Suggestion:
    text: str
    command: str


@dataclass(frozen=True)
class Commands:
    # As the user gave it, or None for the default one.
    db: PathLike

    def line(self, *words: str) -> str:
        return shell.join(["cltune", *words, *(["--db", os.fspath(self.db)] if self.db else [])])

    def probe(self, device: StoredDevice) -> str:
        return self.line("probe", "--device", device.id)

    def search(self, space: Space, like: StoredSearch) -> str:
        """Searches under the same conditions on the machine's strongest device."""
        return self.line("search", *_conditions(space, like))

    def measure(self, space: Space, like: StoredSearch) -> str:
        template = like.fingerprint[:8]
        return self.line("compare", *_conditions(space, like), "--template", template, "--measure")


def _conditions(space: Space, search: StoredSearch) -> list[str]:
    options = {
        "--space": space.origin,
        "--size": search.size.text,
        "--dtype": search.size.dtype,
        "--objective": search.objective,
    }
    return [word for option, text in options.items() if text for word in (option, text)]
