"""A verdict's key must change with all that decides whether an output is right."""

from copy import copy

import pytest
from support import doubling

import tuner
from tuner.space.fingerprint import check_key
from tuner.space.space import BaseSpace

# These reach a verdict through the plan or the size, or cannot affect one.
IN_THE_PLAN = """source rewriter constants launches shapes extended_shapes buffer_dtypes split dims
    optional_dims dtypes group"""
NO_EFFECT = """name description notes origin origin_files is_a_line size_limits any_size any_shape
    arrange params constraints default_config budget flops traffic examples"""


@pytest.mark.parametrize("reference", [None, lambda x: 2 * x])
def test_each_field_of_a_space_is_in_the_key_or_known_to_need_no_place_there(reference):
    space = tuner.define(**doubling(reference=reference))
    fields = {*BaseSpace.__annotations__, *vars(space)}
    judged = fields - {*IN_THE_PLAN.split(), *NO_EFFECT.split()}
    if reference:
        judged.remove("baseline")
    assert len(judged) > 10
    for name in judged:
        changed = copy(space)
        setattr(changed, name, "changed")
        assert check_key(changed) != check_key(space), name
