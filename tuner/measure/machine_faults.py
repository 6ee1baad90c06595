"""Tells a failure of the machine from a failure of the config that happened to run."""

import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from tuner.errors import CltuneError, MachineError, VariantError
from tuner.system import machine

# A compile takes a few MiB, and a driver that fails deletes its files.
_LEAST_FREE_BYTES = 16 * 2**20
_NO_ROOM = re.compile(r"No space left on device|Disk quota exceeded|File (size limit|too large)")
_SHORTAGE = re.compile(
    r"Cannot allocate memory|[Oo]ut of memory|bad_alloc|OUT_OF_HOST_MEMORY|Too many open files"
    r"|Resource temporarily unavailable|Input/output error|IO failure on output"
    # From outside, as by a system that is short of memory.
    r"|The worker died: (Killed|Terminated|Hangup)"
)


def with_true_cause(error: VariantError) -> VariantError:
    """Raises where no other config could run either."""
    if error.status not in ("crash", "compile_error", "launch_error"):
        return error
    # The lines that follow quote the user's source.
    headline = error.message.partition("\n")[0]
    # An error in the user's source stays one, however full the disk is.
    in_source = error.status == "compile_error" and ", line " in headline
    full = None if in_source else _full_folder()
    if full or _NO_ROOM.search(headline):
        cause = f"the disk of {full} is full or nearly so" if full else "it cannot write a file"
        raise CltuneError(
            f"The driver failed, and {cause}. {headline}\nTrials stored so far are kept. "
            "Free some space, and run the same command again."
        ) from None
    if not (in_source or isinstance(error, MachineError)) and _SHORTAGE.search(headline):
        return MachineError("crash", f"{headline} Check the free memory.", tainted=True)
    return error


def _full_folder() -> Path | None:
    # Other drivers build without their cache if they must.
    for folder in (machine.pocl_cache(), Path(tempfile.gettempdir())):
        with suppress(OSError):
            if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
                return folder
    return None
