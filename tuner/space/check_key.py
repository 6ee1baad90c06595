"""Keys that tell whether a stored verdict still holds. Fields count unless they are listed here."""

from tuner.space.fingerprint import fingerprint
from tuner.space.problem import Problem
from tuner.space.space import Space
from tuner.trial import Config

# These decide which configs and sizes there are, or only describe the space.
_NO_EFFECT = {
    *("name", "description", "origin", "flops", "traffic", "params", "constraints", "dims"),
    *("dtypes", "size_limits", "any_size", "any_shape"),
}
# These count through the plan that they give for a config and a size.
_IN_THE_PLAN = {"source", "launches", "shapes", "buffer_dtypes", "split"}


def check_key(space: Space) -> str:
    """Changes with how outputs are judged: the reference, the tolerance, and the rest."""
    # A verdict is on the kernel and not on its test data, for which an application may pass zeros.
    left_out = {"examples", *_NO_EFFECT, *_IN_THE_PLAN}
    if space.reference is not None:
        left_out.add("baseline")
    return fingerprint({name: each for name, each in vars(space).items() if name not in left_out})


def verdict_key(problem: Problem, config: Config, check_key: str) -> str:
    """Changes with whatever can change a config's result or its check, but the rendered source."""
    return fingerprint(problem.outline(config), check_key)
