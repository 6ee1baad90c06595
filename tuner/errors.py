"""The errors that users see. Each message names the cause and the way out."""

import difflib
from collections.abc import Collection

from tuner.trial import Status


class CltuneError(Exception):
    """The work could not be done. It is the base of the other errors. The command exits with 1."""


class RequestError(CltuneError, ValueError):
    """An argument or a space is wrong. It is also a `ValueError`. The command exits with 2."""


class UsersCodeError(RequestError):
    """A function of the user's raised an exception: a reference, a fill or a tolerance."""


class NotTunedError(CltuneError, LookupError):
    """`exact` found nothing, or no known config is right. It is also a `LookupError`."""


class VariantError(CltuneError):
    """One config failed. If `tainted`, its worker may be damaged and must be replaced."""

    def __init__(self, status: Status, message: str, tainted: bool = False) -> None:
        super().__init__(status, message, tainted)
        self.status, self.message, self.tainted = status, message, tainted

    def __str__(self) -> str:
        return self.message


class SignatureError(VariantError):
    """The arguments do not fit the kernel, or the source has no such kernel."""


class MismatchError(VariantError):
    """An output value is out of its bounds."""


class ResetError(VariantError):
    """The config made the system reset the GPU. It must not run again."""


class MachineError(VariantError):
    """The machine failed while a config ran. The config is not at fault."""


def suggestion(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    return f"{hint}Known names: {', '.join(known) or 'none'}."


class WorkerLostError(Exception):
    """A cluster worker has disappeared. The configs that it was running are not at fault."""
