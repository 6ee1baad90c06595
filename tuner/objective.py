"""An objective says what is timed, and which figure of it decides: the time, or another.

It is stored as text: `kernel`, `kernel:energy` or `call:gflops`. `call:energy` is just `energy`.
"""

from collections.abc import Callable, Iterable

from tuner.errors import RequestError
from tuner.trial import ENERGY_J

Objective = str

TIMED = ("call", "stream", "first-call", "kernel")
ENERGY = "energy"
# The kinds of objective, in the order in which a lookup prefers them.
OBJECTIVE_KINDS = (*TIMED, "call-figure", "kernel-figure")
_TIMED_IN_WORDS = {
    "call": "a call with its transfers",
    "stream": "one frame of a stream",
    "first-call": "a first call, which also makes its buffers",
    "kernel": "the kernel without transfers",
}


def timed(objective: Objective) -> str:
    """What is run: one of `TIMED`."""
    return "call" if objective == ENERGY else objective.partition(":")[0]


def figure(objective: Objective) -> str:
    """`energy` or the name of a metric. It is empty if the time decides."""
    return ENERGY if objective == ENERGY else objective.partition(":")[2]


def in_words(objective: Objective) -> str:
    """What is timed, and which figure decides if the time does not."""
    what = _TIMED_IN_WORDS.get(timed(objective), objective)
    return f"{what}, judged by {figure(objective)}" if figure(objective) else what


def deciding_metric(objective: Objective) -> str:
    """The figure's key in a trial's `metrics`. It is empty if the time decides."""
    return ENERGY_J if figure(objective) == ENERGY else figure(objective)


def is_resident(objective: Objective) -> bool:
    """Whether the data stays on the device, so that there are no memory strategies."""
    return timed(objective) == "kernel"


def objective_rank(objective: Objective) -> int:
    """The objective's position in `OBJECTIVE_KINDS`."""
    if not figure(objective):
        return OBJECTIVE_KINDS.index(objective)
    return OBJECTIVE_KINDS.index("kernel-figure" if is_resident(objective) else "call-figure")


def is_other(objective: Objective, asked: Objective | None) -> bool:
    """Whether the objective is a lookup's last resort. A lookup that names none wants speed."""
    return objective != asked if asked else bool(figure(objective))


def is_objective(text: object) -> bool:
    if not (isinstance(text, str) and text.isprintable()):
        return False
    return text in TIMED or (timed(text) in TIMED and bool(figure(text)))


def checked_objective(text: str, known: Callable[[], Iterable[Objective]] = tuple) -> Objective:
    """A metric's name alone means the first of the `known` objectives that has it."""
    if is_objective(text):
        return ENERGY if text == f"call:{ENERGY}" else text
    by_figure = {figure(each): each for each in reversed([*known()]) if figure(each)}
    if text not in by_figure:
        offered = ", ".join(dict.fromkeys([*TIMED, ENERGY, *by_figure]))
        raise RequestError(f"Unknown objective {text!r}. Choose from {offered}, or name a metric.")
    return by_figure[text]
