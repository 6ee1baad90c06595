"""Exports a program's winners: as kernels to paste in, or as a layer that needs no Python."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from tuner.clc.reading import without_comments
from tuner.codegen import c_text
from tuner.errors import NotTunedError, RequestError
from tuner.frontends.capture.recording import Launches, Recording
from tuner.hardware.device import Selector, matching
from tuner.opencl.discovery import driver_words, list_devices
from tuner.programs import layer
from tuner.programs.winners import StoredWinner, stored_winners
from tuner.rewriting.rewrites import AXES
from tuner.space.source import render_own_template
from tuner.store.location import PathLike
from tuner.system import shell
from tuner.text import counted, listed, times

_LAYER_PARTS = {layer.LIBRARY, "winners", "source", "README.md"}


def _winners(recording: Recording, selector: Selector, db: PathLike) -> list[StoredWinner]:
    found = stored_winners(layer.winners_folder(db), recording)
    if selector is not None:
        device = driver_words(matching(selector, list_devices())[0])
        found = [each for each in found if each.device == device]
    if not found:
        search = shell.cltune("search", space=recording.folder, db=db)
        raise NotTunedError(f"No kernel of {recording.program} has a winner yet. Run: {search}")
    return found


def as_kernels(recording: Recording, selector: Selector, db: PathLike) -> str:
    """One winner of each kernel: that of its hottest size, without constants if there is one."""
    found = _winners(recording, selector, db)
    if len(devices := {each.device for each in found}) > 1:
        raise RequestError(
            f"There are winners for {' and for '.join(sorted(devices))}. Choose one with --device."
        )
    by_source: dict[str, dict[str, StoredWinner]] = {}
    for launches in recording.kernels:
        if own := [each for each in found if each.code == launches.code]:
            chosen = by_source.setdefault(launches.source_key, {})
            chosen.setdefault(launches.kernel, min(own, key=partial(_drawbacks, launches)))
    title = f"Kernels of {recording.program} for {devices.pop()}, rewritten by cltune."
    sources = [_one_source([*winners.values()]) for winners in by_source.values()]
    return "\n".join([f"// {c_text.comment(title)}\n", *sources])


def _drawbacks(launches: Launches, winner: StoredWinner) -> tuple[bool, float]:
    ratio = winner.numbers("axis 0")["global"] / launches.global_size[0]
    return winner.has_constants, max(ratio, 1 / ratio)


def _one_source(winners: Sequence[StoredWinner]) -> str:
    """Each winner has the types and functions that it uses. Those that they share stand once."""
    options = winners[0].fields["options"].removesuffix("-w").strip()
    lines = [f"// ==== One source. Its options, apart from -I: {c_text.comment(options or 'none')}"]
    seen = set()
    for winner in winners:
        lines += ["", *(f"// {line}" for line in _how_to_launch(winner))]
        for item in _items(winner.source):
            code = without_comments(item).strip()
            # A conditional directive must stay with its #endif.
            if code not in seen or not code or code.startswith("#"):
                lines.append(item)
            seen.add(code)
    return "\n".join(lines) + "\n"


def _items(source: str) -> Iterator[str]:
    """Each directive, declaration and function at the top level."""
    item: list[str] = []
    depth = 0
    for line, code in zip(source.split("\n"), without_comments(source).split("\n"), strict=True):
        item.append(line)
        depth += code.count("{") - code.count("}")
        is_alone = len(item) == 1 and (not code.strip() or code.startswith("#"))
        is_complete = not depth and code.rstrip().endswith(("}", ";"))
        if (is_alone or is_complete) and not code.endswith("\\"):
            yield "\n".join(item)
            item = []
    yield "\n".join(item)


def _length_of(axis: Mapping[str, float]) -> str:
    """An axis of the winner's global size, as C."""
    merged, factor, local = (int(axis[name]) for name in ("merged", "factor", "new_local"))
    length = AXES[int(axis["source"])]
    if merged > 1:
        length = f"({length} + {merged - 1}) / {merged}"
    if factor > 1:
        length = f"{length} * {factor}"
    return f"({length} + {local - 1}) / {local} * {local}" if local > 1 else length


def _how_to_launch(winner: StoredWinner) -> list[str]:
    launch = winner.numbers("launch")
    axes = [winner.numbers(f"axis {at}") for at in range(int(launch["rank"]))]
    old, grid = AXES[: len(axes)], map(_length_of, axes)
    group = ", ".join(f"{axis['new_local']:.0f}" for axis in axes)
    tuned = " x ".join(f"{axis['global']:.0f}" for axis in axes)
    gain = times(winner.numbers("result")["gain"])
    lines = [
        f"This version of {winner.fields['kernel']} is {gain} faster at {tuned}. "
        f"If your old global size is ({', '.join(old)}), launch it with:",
        f"  the global size ({', '.join(grid)}),",
        f"  the local size {f'({group})' if axes[0]['new_local'] else 'NULL'}, and no offset,",
        "  your own arguments,",
    ]
    if launch["takes_offset"]:
        lines.append("  then your old global offset, as one more int argument for each axis,")
    if launch["takes_grid"]:
        added = counted(len(axes), "more int argument")
        lines.append(f"  and {added} at the end: your old global size {listed(old)},")
    return [*lines[:-1], lines[-1].removesuffix(",") + "."]


def as_layer(recording: Recording, selector: Selector, db: PathLike, out: str) -> Path:
    """Writes the folder, and returns its library."""
    found, library = _winners(recording, selector, db), layer.built_layer()
    source, folder = layer.winners_folder(db), Path(out).expanduser().absolute()
    if ":" in str(folder):
        raise RequestError(f"OpenCL's loader cannot take {folder}. Name a folder without a colon.")
    if os.path.lexists(folder):
        names = {each.name for each in folder.iterdir()} if folder.is_dir() else {""}
        if names and names != _LAYER_PARTS:
            raise RequestError(f"{folder} exists, and holds more than a layer. Name a new folder.")
        shutil.rmtree(folder / "winners", ignore_errors=True)
        # A running program has the old library mapped, so that file must not be written over.
        (folder / layer.LIBRARY).unlink(missing_ok=True)

    keys = {each.path.parent.name for each in found}
    files = [file for each in found for file in each.files]
    files += [each for each in source.glob("binaries/*") if each.read_text().strip() in keys]
    files += filter(Path.exists, (source / "buffers" / each.key for each in recording.buffers))
    (folder / "winners" / "binaries").mkdir(parents=True)
    for file in files:
        target = folder / "winners" / file.relative_to(source)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, target)
    shutil.copytree(
        layer.SOURCES,
        folder / "source",
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("*.mako"),
    )
    shutil.copy(library, folder / layer.LIBRARY)
    readme = render_own_template("layer/README.md.mako", program=recording.program, layer=layer)
    (folder / "README.md").write_text(readme, encoding="utf-8")
    return folder / layer.LIBRARY
