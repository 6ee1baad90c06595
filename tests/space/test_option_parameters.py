"""A word of `options` that names a parameter stands for that parameter's value."""

import json

import numpy as np
import pytest
from headers import run_headers
from support import statuses, store

import tuner
from tuner.space.problem import Problem

# Each MARK is within the tolerance, and shows in the result.
SOURCE = """
#ifdef FLAGS
#error FLAGS is a macro
#endif
#ifndef MARK
#define MARK 0
#endif
kernel void mark(global float *y, int n)
{
    int i = get_global_id(0);
    if (i < n)
        y[i] = 1000 + MARK;
}
"""
FLAGS = ["", "-DMARK=1", "-D MARK=2 -cl-mad-enable"]


def marking(flags=FLAGS, options="-DOTHER FLAGS", **params):
    return tuner.Space(
        "mark",
        source=SOURCE,
        params={"FLAGS": flags, **params},
        options=options,
        dims={"n": 64},
        buffers=[tuner.Buffer("y", "out", ["n"])],
        launches=[tuner.Launch("mark", args=["y", "n"], global_size="n", local_size=16)],
        atol=5,
        any_size=True,
    )


@pytest.mark.parametrize(
    ("options", "value", "wanted"),
    [
        ("FLAGS", "", ()),
        ("-w FLAGS -DA", "-D B=1  -cl-mad-enable", ("-w", "-D", "B=1", "-cl-mad-enable", "-DA")),
        (["FLAGS"], "'-DA=1 + 2'", ("-DA=1 + 2",)),
        (
            "-D FLAGS -U FLAGS -DA=FLAGS FLAGS",
            "-w",
            ("-D", "FLAGS", "-U", "FLAGS", "-DA=FLAGS", "-w"),
        ),
        ("-D FLAGS", 3, ("-D", "FLAGS")),
    ],
)
def test_which_words_are_replaced(options, value, wanted):
    assert marking([value], options).options_of({"FLAGS": value}) == wanted


@pytest.mark.parametrize(
    ("value", "message"),
    [(1, "must be text"), ("-Iinc", "Move -I"), ("-w -I inc", "Move -I"), ("-DA='1", "quotes")],
)
def test_bad_values_are_refused_at_once(value, message):
    with pytest.raises(tuner.RequestError, match=message):
        marking(["", value])


def test_a_value_can_name_a_wide_type_and_another_parameter(device):
    space = marking(["", "-DT=float16 -DMARK=STEP"], STEP=[3])
    problem = Problem(space, space.size(), device, "kernel")
    plain, wide = (problem.plan({"FLAGS": x, "STEP": 3}) for x in space.params["FLAGS"])
    assert (plain.alignment, wide.alignment) == (16, 64)
    assert "#define STEP 3" in wide.source


@pytest.mark.soak
def test_a_search_builds_each_config_with_its_options(device):
    space = marking(["", "-DMARK=1", "-DMARK=99"])
    result = tuner.search(space, device=device, objective="kernel", trials=3)
    assert statuses(result, "FLAGS") == {"": "ok", "-DMARK=1": "ok", "-DMARK=99": "wrong"}


def test_load_and_the_exports_use_the_options_of_the_winner(device, db):
    space = marking()
    store(db, space, device, 64, ({}, 2.0), ({"FLAGS": FLAGS[2]}, 1.0))
    assert set(tuner.load(space, device=device)(size=64)) == {1002}
    texts = {x: tuner.export(space, device=device, format=x).text for x in ("cl", "json")}
    assert "// Build options: -DOTHER -D MARK=2 -cl-mad-enable\n" in texts["cl"]
    assert json.loads(texts["json"])["options"] == ["-DOTHER", "-D", "MARK=2", "-cl-mad-enable"]


@pytest.mark.soak
def test_each_program_of_a_header_has_its_own_options(device, db, tmp_path):
    space, marks = marking(), {64: 1, 65536: 2}
    for n, mark in marks.items():
        store(db, space, device, n, ({}, 2.0), ({"FLAGS": FLAGS[mark]}, 1.0))
    tuner.export(space, device=device, size="any", name="every", out=tmp_path / "every.h")
    for n, mark in marks.items():
        one = tuner.export(space, device=device, size=n, name="one", out=tmp_path / "one.h")
        # The baseline, for other devices, has the same source.
        assert '"-w -DOTHER",' in one.text
        problem = Problem(space, space.size(n), device, "call")
        for name in ("one", "every"):
            got = run_headers(tmp_path, "c", problem, [name], [{}], any_size=name == "every")
            np.testing.assert_array_equal(got[name, 0], np.full(n, 1000 + mark))
