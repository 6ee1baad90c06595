"""Explains why the trials of a search failed."""

from collections import Counter
from collections.abc import Sequence

from tuner.space.problem import Problem
from tuner.text import counted
from tuner.trial import CAUSES, GUARD_SIDES, MACHINE_FAULT, Trial, describe


def failures_by_cause(trials: Sequence[Trial]) -> list[str]:
    """A sentence for each cause, so that many compile errors do not hide one wrong result."""
    sentences = []
    for status, words in CAUSES.items():
        if failed := [trial for trial in trials if trial.status == status]:
            message = " ".join(most_common_failure(failed)[0].message.split())
            example = "For example: " if len(failed) > 1 else ""
            sentences.append(f"{counted(len(failed), 'config')} {words}. {example}{message}")
    return sentences


def most_common_failure(trials: Sequence[Trial]) -> tuple[Trial, int]:
    """Returns the first trial with the most common failure, and how many failed that way."""
    failed = [trial for trial in trials if not trial.right]
    status = Counter(trial.status for trial in failed).most_common(1)[0][0]
    message, count = Counter(t.message for t in failed if t.status == status).most_common(1)[0]
    return next(trial for trial in failed if trial.message == message), count


def no_winner(trials: Sequence[Trial], problem: Problem) -> str:
    if all(trial.right for trial in trials):
        return "No config was verified. Allow more trials or more time."
    counts = Counter(trial.status for trial in trials).most_common()
    example, count = most_common_failure(trials)
    message = (
        f"No config worked: {', '.join(f'{n} {status}' for status, n in counts)}. "
        f"The most common reason ({count} of {len(trials)}), first with "
        f"{describe(example.config)}:\n{example.message}"
    )
    baselines = [trial for trial in trials if trial.config == problem.baseline]
    # Without a reference, the baseline is compared with another run of itself.
    is_unsteady = not problem.space.reference and any(t.status == "wrong" for t in baselines)
    if is_unsteady:
        message += (
            "\nThe untuned kernel itself failed. It may read outside a buffer, leave values "
            "unwritten, or have a race."
        )
    if is_unsteady or any(map(may_have_left_its_buffers, [example, *baselines])):
        message += "\n" + "\n    ".join(shapes_and_grids(problem))
    return message


def may_have_left_its_buffers(trial: Trial) -> bool:
    if trial.status == "crash":
        return not trial.message.startswith(MACHINE_FAULT)
    return any(f"wrote {side}" in trial.message for side in GUARD_SIDES)


def shapes_and_grids(problem: Problem) -> list[str]:
    """The likely cause of a crash or a changed guard band, and then the facts to check."""
    plan = problem.outline(problem.baseline)
    declared = {buffer.name: buffer.shape for buffer in problem.space.buffers}
    lines = [
        "The likely cause is a buffer that is too small for the kernel's subscripts, or a grid "
        f"that is too large. Check the shapes and the grid. For the baseline at {problem.size}:"
    ]
    for buffer in plan.buffers:
        axes, shape = declared.get(buffer.name, ()), str(buffer.shape)
        if not callable(axes) and len(axes) == len(buffer.shape):
            shape = f"[{', '.join(map(str, axes))}] = {shape}"
        lines.append(f"{buffer.name} has the shape {shape}.")
    for launch in plan.launches:
        group = f"the local size {launch.local_size}" if launch.local_size else "any local size"
        lines.append(f"{launch.kernel} runs with the global size {launch.global_size} and {group}.")
    if any(launch.local_size for launch in plan.launches):
        lines.append(
            "A global size is rounded up to whole groups, so a kernel must test its index."
        )
    return list(dict.fromkeys(lines))
