import pytest

from tuner.expr.expression import Scope
from tuner.space.domain import Domain


@pytest.mark.parametrize(
    ("constraint", "nearest"),
    [
        ("a != 2", {"a": 1, "b": 0}),
        ("a + 2 * b >= 5", {"a": 2, "b": 2}),
        ("b == 3", {"a": 2, "b": 3}),
    ],
)
def test_the_nearest_feasible_config(constraint, nearest):
    choices = {"a": (0, 1, 2), "b": (0, 1, 2, 3)}
    domain = Domain(choices, [Scope(choices).expression("it", f"({constraint})")])
    assert domain.closest({"a": 2, "b": 0}) == nearest
