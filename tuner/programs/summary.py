"""Says where a program's time goes, and what a search has gained: as text, and as JSON."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tuner.frontends.capture.recording import Launches, Recording
from tuner.programs.comparing import Gain
from tuner.programs.flags import CHANGES, Advice
from tuner.programs.tuning import Outcome, Tuning
from tuner.system import shell
from tuner.text import (
    bullets,
    labelled,
    listed,
    milliseconds,
    percent,
    table,
    table_text,
    times,
    wrapped,
)

_MOST_ROWS, _LEAST_SHARE = 10, 0.001
# The start of `cltune run` shows in a program that is shorter than this.
_SHORT_PROGRAM_SECONDS = 2
_MOST_QUOTED = 80
_LEAST_GAIN = 1.02


@dataclass(frozen=True)
class _Row:
    name: str
    is_kernel: bool
    size: str
    count: int
    seconds: float


def _size(lengths: Sequence[int]) -> str:
    return "x".join(map(str, lengths))


def _bytes(count: float) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**16 else f"{count:,.0f} bytes"


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else milliseconds(seconds * 1e3)


def _rows(recording: Recording) -> list[_Row]:
    rows = [
        _Row(x.kernel, True, _size(x.global_size), x.count, x.seconds) for x in recording.kernels
    ]
    by_kind = defaultdict(list)
    for buffers in recording.buffers:
        for kind, tally in {"create": buffers, **buffers.transfers}.items():
            by_kind[kind].append(tally)
    for kind, tallies in by_kind.items():
        nbytes, count = sum(x.nbytes for x in tallies), sum(x.count for x in tallies)
        size = _bytes(nbytes / count) if nbytes and count else ""
        rows.append(_Row(kind, False, size, count, sum(x.seconds for x in tallies)))
    return sorted(rows, key=lambda row: row.seconds, reverse=True)


def _share(seconds: float, recording: Recording) -> float:
    total = recording.kernel_seconds + recording.moving_seconds
    return seconds / total if total else 0


def where_the_time_goes(recording: Recording) -> str:
    rows = _rows(recording)
    large = [row for row in rows if _share(row.seconds, recording) >= _LEAST_SHARE]
    shown = large[:_MOST_ROWS] or rows[:1]
    if len(rest := rows[len(shown) :]) > 1:
        count, seconds = sum(row.count for row in rest), sum(row.seconds for row in rest)
        rest = [_Row(f"{len(rest)} others", True, "", count, seconds)]
    cells = [
        [
            row.name if row.is_kernel else f"({row.name} memory)",
            row.size,
            f"{row.count:,}",
            _time(row.seconds),
            percent(_share(row.seconds, recording)),
        ]
        for row in (*shown, *rest)
    ]
    title = (
        f"{recording.program} ran for {_time(recording.seconds)}. Kernels took "
        f"{_time(recording.kernel_seconds)}, memory {_time(recording.moving_seconds)}, "
        f"and building {_time(recording.build_seconds)}."
    )
    text = table_text(table(title, [["", "size", "calls", "time", "share"], *cells], labels=2))
    if recording.ending:
        kept = f"{recording.program} {recording.ending}. What it did until then is recorded."
        return f"{wrapped(kept)}\n{text}"
    return text


def recording_json(recording: Recording) -> dict[str, Any]:
    def entry(row: _Row) -> dict[str, Any]:
        figures = {"count": row.count, "seconds": row.seconds}
        return {
            "name": row.name,
            "size": row.size,
            **figures,
            "share": _share(row.seconds, recording),
        }

    rows = _rows(recording)
    return {
        "program": recording.program,
        "recording": str(recording.folder),
        "seconds": recording.seconds,
        "ending": recording.ending or None,
        "build_seconds": recording.build_seconds,
        "kernels": [entry(row) for row in rows if row.is_kernel],
        "transfers": [entry(row) for row in rows if not row.is_kernel],
    }


def _label(launches: Launches) -> str:
    return f"{launches.kernel} at {_size(launches.global_size)}"


def _rewrites(tuned: Outcome) -> list[str]:
    """Those of the winner, the most valuable first."""
    assert tuned.result and tuned.trial and tuned.result.space.rewriter
    names = [name for name, _ in tuned.result.space.rewriter.without_each(tuned.trial.config)]
    worth = tuned.result.worth
    return sorted(names, key=lambda name: worth.get(name) or float("inf"), reverse=True)


def _winners_table(tuning: Tuning) -> str:
    rows = [["", "rewritten mainly by", "before", "after", "gain"]]
    for each in tuning.tuned:
        assert each.result and each.trial
        before, after = each.result.baseline.ms(), each.trial.ms()
        figures = [milliseconds(before), milliseconds(after), times(before / after)]
        rows.append([_label(each.launches), ", ".join(_rewrites(each)[:3]), *figures])
    title = f"Winners on {' and '.join(map(str, tuning.devices))}, for one launch"
    return table_text(table(title, rows, labels=2)) if tuning.tuned else ""


def _about_buffers(advice: Advice) -> str:
    buffers = advice.buffers
    what = f"{advice.argument} ({_bytes(buffers.nbytes / buffers.count)}, from {advice.place})"
    sentences = []
    if advice.applied:
        saving = milliseconds(advice.saving_ms(advice.applied))
        sentences.append(
            f"Running with the winners adds CL_MEM_ALLOC_HOST_PTR, which saves {saving}."
        )
    if advice.advised:
        saving = milliseconds(advice.saving_ms(advice.advised))
        sentences.append(f"To save {saving}, {CHANGES[advice.advised]}.")
    return f"{what}: {' '.join(sentences) or 'No other flags are clearly faster.'}"


def _faster(before: float, after: float, is_noise: bool) -> str:
    gain = before / after if after else 1
    if gain <= _LEAST_GAIN:
        return f"{_time(after)}, no faster than before ({_time(before)})"
    verdict = "within noise of the time" if is_noise else f"{times(gain)} faster than"
    return f"{_time(after)}, {verdict} before ({_time(before)})"


def _gain_rows(gain: Gain) -> list[tuple[str, str]]:
    output = "The winners changed nothing in what the program printed. Files were not compared."
    if gain.difference:
        plain, tuned = (repr(line[:_MOST_QUOTED]) for line in gain.difference)
        output = f"With the winners, the program printed {tuned} in place of {plain}."
    rows = [
        ("Program", _faster(*gain.program, "program" in gain.within_noise)),
        ("Kernels", _faster(*gain.kernels, "kernels" in gain.within_noise)),
        ("Output", output),
    ]
    if gain.program[1] < _SHORT_PROGRAM_SECONDS:
        note = "cltune run adds the time to start Python, often 0.1 s. An exported layer does not."
        rows.append(("Start-up", note))
    if gain.unused:
        rows.append(
            ("Unused", f"No launch met the conditions of the winner of {', '.join(gain.unused)}.")
        )
    return rows


def what_was_gained(
    tuning: Tuning,
    gain: Gain | None,
    notes: Sequence[str],
    command: Sequence[str],
    db: str | None,
    verbose: bool = False,
) -> str:
    left = [f"{_label(each.launches)}: {each.reason}." for each in tuning.outcomes if each.reason]
    has_winners = tuning.tuned or any(each.applied for each in tuning.buffers)
    rows = _gain_rows(gain) if gain else []
    if not has_winners:
        rows.append(("Result", f"Nothing in {tuning.recording.program} was made faster."))
    rows += [("Note", note) for note in notes]
    if rounding := [each.launches.kernel for each in tuning.tuned if not each.winners[0].is_exact]:
        names = listed(dict.fromkeys(rounding))
        rows.append(("Floats", f"{names} may round differently. For identical bits, use --exact."))
    buffers = [each for each in tuning.buffers if verbose or each.applied or each.advised]
    # A command is not wrapped, so that it can be copied.
    lines = []
    if has_winners:
        run = shell.cltune("run", db=db)
        lines.append(f"Run it    {run} -- {shell.join(command) or 'PROGRAM'}")
    if command:
        lines.append(f"Recorded  {_from_home(tuning.recording.folder)}")
    blocks = [
        labelled(rows, label_width=10) if rows else "",
        _winners_table(tuning),
        bullets("Left alone", left),
        bullets("Buffers, over the whole run", [*map(_about_buffers, buffers)]),
        "\n".join(lines),
    ]
    if verbose:
        blocks = [*(each.result.details() for each in tuning.outcomes if each.result), *blocks]
    return "\n\n".join(filter(None, blocks))


def _from_home(path: Path) -> str:
    if path.is_relative_to(home := Path.home()):
        return f"~/{shell.quote(str(path.relative_to(home)))}"
    return shell.quote(str(path))


def tuning_json(tuning: Tuning, gain: Gain | None, notes: Sequence[str]) -> dict[str, Any]:
    kernels = [
        {
            "kernel": each.launches.kernel,
            "space": tuning.recording.space_name(each.launches),
            "global_size": each.launches.global_size,
            "share": _share(each.launches.seconds, tuning.recording),
            "left_alone": each.reason or None,
            "config": each.trial and each.trial.config,
            "gain": each.winners[0].gain if each.winners else None,
            "exact": each.winners[0].is_exact if each.winners else None,
            "trials": each.result.counts if each.result else {},
        }
        for each in tuning.outcomes
    ]
    names = ("argument", "place", "present", "ms", "applied", "advised")
    return {
        "recorded": recording_json(tuning.recording),
        "kernels": kernels,
        "buffers": [
            {name: getattr(each, name) or None for name in names} for each in tuning.buffers
        ],
        "both_ways": asdict(gain) if gain else None,
        "notes": notes,
        "interrupted": tuning.was_interrupted,
    }
