"""Variants that crash, hang or write astray. On the CPU only."""

import subprocess
import sys

import pytest
from support import HELPERS, TARGET, faulty, statuses

pytestmark = pytest.mark.usefixtures("cpu")

EXPECTED = {
    "sluggish": "ok",
    "none": "ok",
    "wild_pointer": "crash",
    "endless_loop": "timeout",
    "endless_compile": "timeout",
    "writes_nothing": "wrong",
    "writes_half": "wrong",
    "one_nan": "wrong",
    "group_of_one": "launch_error",
    "past_the_end": "wrong",
    "before_the_start": "wrong",
    "into_the_input": "wrong",
    "past_the_input": "wrong",
    "no_edge_guard": "wrong",
    "only_multiples_of_64": "wrong",
    "bad_syntax": "compile_error",
    "counts_twice": "wrong",
    "slightly_off": "wrong",
    "unstated_tile": "launch_error",
}
if TARGET == "rusticl":
    # llvmpipe ends every loop.
    del EXPECTED["endless_loop"]


def test_one_space_with_every_fault(new_workers):
    result = faulty([*EXPECTED, "huge_tile"])
    assert statuses(result, "FAULT") == EXPECTED
    assert result.best.config == {"FAULT": "none"}
    messages = {trial.config["FAULT"]: trial.message for trial in result.trials}
    assert ("Access violation" if sys.platform == "win32" else "Segmentation fault") in messages[
        "wild_pointer"
    ]
    assert "Compiling took over" in messages["endless_compile"]
    assert "arg0[77] is nan" in messages["one_nan"]
    assert "work-group size (1, 1, 1)" in messages["group_of_one"]
    assert "past the end of arg0" in messages["past_the_end"]
    assert "into the input arg1" in messages["into_the_input"]

    again = faulty([*EXPECTED, "huge_tile"])
    assert (again.trials, again.resumed, again.best.config) == (
        [],
        len(EXPECTED),
        {"FAULT": "none"},
    )


def test_a_script_with_a_context_and_no_main_guard():
    script = (
        "import pyopencl as cl; context = cl.create_some_context(False); print('started')\n"
        "cl.Program(context, '__kernel void k() {}').build()\n"
        "from support import tune; print(tune().best.status)"
    )
    done = subprocess.run(
        [sys.executable, "-"], input=script, cwd=HELPERS, capture_output=True, text=True
    )
    assert done.stdout.split() == ["started", "ok"], done.stderr
