"""The errors that users see. Each message names the cause and the way out."""

import difflib
from collections.abc import Collection

from tuner.trial import Status


class CltuneError(Exception):
    """The work could not be done. The command exits with 1."""


class RequestError(CltuneError, ValueError):
    """The request itself is wrong. The command exits with 2."""


class UsersCodeError(RequestError):
    """A reference, a fill or a tolerance raised."""


class NotTunedError(CltuneError, LookupError):
    """The database holds no config that may be served for the request."""


class VariantError(CltuneError):
    """One config failed. `tainted` says that its process may be damaged."""

    def __init__(self, status: Status, message: str, tainted: bool = False) -> None:
        super().__init__(status, message, tainted)
        self.status, self.message, self.tainted = status, message, tainted

    def __str__(self) -> str:
        return self.message


class SignatureError(VariantError):
    """The arguments do not fit the kernel, or the source has no such kernel."""


class MismatchError(VariantError):
    """An output value is out of its bounds."""


class MachineError(VariantError):
    """The machine failed while a config ran, which says nothing about that config."""


def suggestion(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    return f"{hint}Known names: {', '.join(known) or 'none'}."


class WorkerLostError(Exception):
    """A evaluator has gone with its machine, which says nothing of the configs that were on it."""
