"""A user's own space, cut into chunks."""

import numpy as np
import pytest
from headers import run_headers
from support import store

import tuner
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.space.problem import Problem

SOURCE = """
__kernel void smooth(__global const int *x, __global int *y, int n)
{
    const int i = get_global_id(0);
    if (i < n)
        y[i] = (i > 0 ? x[i - 1] : 0) + x[i] + (i + 1 < n ? x[i + 1] : 0);
}

__kernel void peak(__global const int *x, __global int *y, int n)
{
    *y = x[0];
    for (int i = 1; i < n; i++)
        *y = max(*y, x[i]);
}
"""


def space_of(kernel="smooth", **changes):
    launch = tuner.Launch(
        kernel,
        args=["x", "y", "n"],
        global_size=lambda n: n if kernel == "smooth" else 1,
        local_size=lambda group: group if kernel == "smooth" else 1,
    )
    arguments = {
        "source": SOURCE,
        "params": {"group": [64]},
        "dims": {"n": 140_001},
        "dtypes": ["int32"],
        "buffers": buffers(),
        "launches": [launch],
        "reference": lambda x: np.convolve(x, [1, 1, 1], "same"),
        "any_size": True,
        "split": tuner.Split("n", halo=1),
    }
    return tuner.Space(kernel, **{**arguments, **changes})


def buffers(role="out", shape=("n",)):
    return [tuner.Buffer("x", "in", ["n"]), tuner.Buffer("y", role, shape)]


@pytest.mark.parametrize("objective", ["call", "stream", "first-call"])
def test_chunks_are_searched(device, objective):
    result = tuner.search(space_of(), device=device, objective=objective, memory="pinned", trials=9)
    assert all(trial.right for trial in result.trials), result
    assert {trial.config["chunks"] for trial in result.trials} == {1, 4}


def test_a_forgotten_halo_never_wins(device):
    space = space_of(split=tuner.Split("n"))
    result = tuner.search(space, device=device, memory="copy", trials=2)
    assert [(t.config["chunks"], t.status) for t in result.trials] == [(1, "ok"), (4, "wrong")]
    assert result.best.config["chunks"] == 1


def test_outputs_are_merged_in_python_and_in_c(device, queue, db, tmp_path):
    split = tuner.Split("n", combine="max")
    space = space_of("peak", buffers=buffers(shape=()), split=split, reference=np.max)
    problem = Problem(space, space.size(), device, "call")
    plan = problem.plan({**problem.baseline, "chunks": 4})
    x, y = np.random.default_rng(0).permutation(140_001).astype(np.int32), np.zeros((), np.int32)
    timing = Runner(queue, 1).call(Program(queue, plan), plan, {"x": x, "y": y})()
    assert (y, len(plan.overlap.chunks)) == (140_000, 4)
    assert min(timing.upload_ms, timing.kernel_ms, timing.download_ms) >= 0

    store(db, space, device, None, ({"chunks": 4}, 1.0))
    tuner.export(space, device=device, out=tmp_path / "peak.h")
    assert run_headers(tmp_path, "c", problem, ["peak"], [{"x": x}]) == {("peak", 0): 140_000}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"split": tuner.Split("m")}, "no dimension"),
        ({"any_size": False}, "Add any_size=True"),
        ({"buffers": buffers("inout")}, "changed in place"),
        ({"buffers": buffers(shape=())}, "halo twice"),
        ({"buffers": buffers(shape=()), "split": tuner.Split("n")}, "Give combine="),
        ({"buffers": buffers(shape=(2, "n"))}, "cannot cut y"),
        ({"buffers": buffers(shape=lambda n: n)}, "cannot cut y"),
        ({"split": tuner.Split("n", halo=-1)}, "from 0 up"),
        ({"source": None, "template": "// ${n}\n" + SOURCE}, "Pass it to the kernel"),
    ],
)
def test_a_split_that_cannot_work_is_refused(device, db, changes, message):
    with pytest.raises(tuner.RequestError, match=message):
        tuner.search(space_of(**changes), device=device, trials=1)
    assert not db.exists()
