"""Builds the layer in `templates/layer/`, and starts a program with it.

The command `run` needs only this module. It imports little, because the program is waiting.
"""

import errno
import hashlib
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from tuner import folders
from tuner.errors import CltuneError, RequestError
from tuner.store.location import PathLike, database_path
from tuner.system import cache, shell

LIBRARY = "libcltune.so"
SOURCES = folders.TEMPLATES / "layer"
# With `nodelete`, a driver's table can keep the layer's functions after the loader has closed it.
FLAGS = ("-std=gnu11", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread")
LINK_FLAGS = ("-Wl,-z,nodelete", "-ldl")
# The first is for loaders that know layers, and the second for the others.
LOADER_VARIABLES = ("OPENCL_LAYERS", "OCL_ICD_FILENAMES")

# Python and cltune set these for themselves.
_NOT_THE_USERS = ("LC_CTYPE", "POCL_AFFINITY")


def require_linux() -> None:
    if sys.platform != "linux":
        raise RequestError(
            "cltune can record and run a program only on Linux. Here, tune its kernels one by one, "
            "starting with: cltune init kernel.cl"
        )


class CannotStartError(RequestError):
    def __init__(self, program: str, error: OSError) -> None:
        advice = "Check its path, and that you may run it."
        if error.errno == errno.ENOEXEC:
            advice = "A script needs a first line such as #!/bin/sh."
        elif "/" not in program and Path(program).is_file():
            advice = f"To tune a kernel, write --space {program}. To run it, write ./{program}."
        elif "/" not in program:
            advice += " For a space, use --space."
        super().__init__(f"Cannot run {shell.quote(program)}: {error.strerror}. {advice}")
        # The exit status that a shell would give.
        self.status = 127 if error.errno == errno.ENOENT else 126


def require_a_program(command: Sequence[str]) -> None:
    require_linux()
    if not command[0]:
        raise RequestError("The program's name is empty. Give one, as in -- ./app")


def winners_folder(db: PathLike) -> Path:
    """A winner is source code, which the database never holds. So winners are beside it."""
    path = database_path(db).absolute()
    return path.with_name(f"{path.name}-winners")


def built_layer() -> Path:
    """Builds it once for each version of its source."""
    require_linux()
    compiler = shell.split(os.environ.get("CC", "")) or ["cc"]
    sources = sorted(SOURCES.glob("*.[ch]"))
    # Machines with different systems can share a home folder.
    facts = repr((compiler, platform.machine(), platform.libc_ver(), FLAGS)).encode()
    key = hashlib.sha256(facts + b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
    library = cache.path_of(f"layers/{key}/{LIBRARY}")
    if not os.access(library, os.R_OK):
        _build(compiler, [each for each in sources if each.suffix == ".c"], library)
    return library


def _build(compiler: Sequence[str], sources: Sequence[Path], library: Path) -> None:
    if compiler == ["cc"]:
        compiler = [next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")]
    if not shutil.which(compiler[0]):
        raise CltuneError(
            f"cltune builds a small library to see a program's calls, and found no C compiler "
            f"named {compiler[0]}. Install one, as with `sudo apt-get install gcc libc6-dev` or "
            "`sudo dnf install gcc`, or set CC."
        )
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            draft = Path(folder, LIBRARY)
            command = [*compiler, *FLAGS, *map(str, sources), "-o", str(draft), *LINK_FLAGS]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise CltuneError(
                    f"{compiler[0]} could not build cltune's layer. It needs the C library's "
                    f"headers, which are in libc6-dev or glibc-devel.\n{done.stderr[:2000]}"
                )
            draft.replace(library)
    except OSError as error:
        raise CltuneError(
            f"Cannot write cltune's layer into {library.parent}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that you can write."
        ) from None


def users_environment() -> dict[str, str]:
    environment = {name: x for name, x in os.environ.items() if name not in _NOT_THE_USERS}
    at_start = os.fsdecode(Path("/proc/self/environ").read_bytes())
    for name, _, value in (entry.partition("=") for entry in at_start.split("\0")):
        if name in _NOT_THE_USERS:
            environment[name] = value
    return environment


def environment(winners: Path | None, recording: Path | None = None) -> dict[str, str]:
    """The user's environment, with the layer turned on."""
    library, changed = str(built_layer()), users_environment()
    if ":" in library:
        raise CltuneError(
            f"OpenCL's loader cannot take the path {library}, because it has a colon. "
            "Set XDG_CACHE_HOME to a folder without one."
        )
    for name in LOADER_VARIABLES:
        # An exported layer, or that of an outer run, would see each call too.
        others = [x for x in changed.get(name, "").split(":") if x and Path(x).name != LIBRARY]
        changed[name] = ":".join([*others, library])
    # pyopencl's own cache, which it uses on AMD's and Intel's drivers, cannot be made to refresh.
    changed["PYOPENCL_NO_CACHE"] = "1"
    changed["CLTUNE_WINNERS"] = str(winners or "")
    changed.pop("CLTUNE_RECORDING", None)
    if recording:
        changed["CLTUNE_RECORDING"] = str(recording.absolute())
    return changed


def run(command: Sequence[str], db: PathLike = None, verbose: bool = False) -> NoReturn:
    """This process becomes the program, so its streams, signals and exit status are its own."""
    require_a_program(command)
    winners = winners_folder(db)
    try:
        if not winners.is_dir():
            raise CltuneError(
                f"No program is tuned yet. Run: cltune search -- {shell.join(command)}"
            )
        changed = environment(winners)
    except CltuneError as error:
        print(f"cltune: The program runs as it is. {error}", file=sys.stderr, flush=True)
        changed = users_environment()
    if verbose:
        changed["CLTUNE_VERBOSE"] = "1"
    # Python ignores these two, and the program would inherit that.
    for name in ("SIGPIPE", "SIGXFSZ"):
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), changed)
    except OSError as error:
        raise CannotStartError(command[0], error) from None
