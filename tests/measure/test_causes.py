"""Each message names the real cause, and a fault of the machine is no verdict on a config."""

import os
import re
import signal
import subprocess
import time

import pytest
from support import CLTUNE, DOUBLE, MANY, cltune, sql, start, store, stored_trials, tune, wait_until

import tuner

VARIANTS = {
    "source": DOUBLE.replace("2 *", "(V - V + 2) *"),
    "params": {"V": range(3)},
    "local_size": 8,
}


@pytest.fixture
def in_workers(tmp_path, monkeypatch):
    """Runs a statement in each worker before it builds the variant V=1, until that is undone."""

    def install(statement):
        path = tmp_path / "sitecustomize.py"
        # A new name in the source keeps PoCL from taking the program from its cache.
        path.write_text(
            "import os, resource, signal\n"
            "from tuner.opencl import program\n"
            "def build(context, source, options=(), build=program.build):\n"
            "    if 'define V 1' in source:\n"
            f"        {statement}\n"
            "        source += f'int new{os.urandom(8).hex()}(void);'\n"
            "    return build(context, source, options)\n"
            "program.build = build\n"
        )
        monkeypatch.syspath_prepend(tmp_path)
        return path.unlink

    return install


def test_a_disk_that_fills_during_a_compile_is_no_verdict(db, in_workers):
    undo = in_workers("resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))")
    with pytest.raises(tuner.CltuneError, match=r"(?s)cannot write.*Free some space"):
        tune(**VARIANTS, sampler="exhaustive")
    assert {status for (status,) in sql(db, "SELECT status FROM trials")} == {"ok"}
    undo()
    again = tune(**VARIANTS)
    assert 1 in [trial.config["V"] for trial in again.trials if trial.right]


@pytest.mark.parametrize(
    ("statement", "cause"),
    [("os.kill(os.getpid(), signal.SIGKILL)", "Killed"), ("{}['lost']", "raised KeyError: 'lost'")],
)
def test_a_worker_that_is_killed_or_raises_is_no_verdict(db, in_workers, statement, cause):
    in_workers(statement)
    result = tune(**VARIANTS)
    assert sql(db, "SELECT config ->> 'V' FROM trials ORDER BY 1") == [(0,), (2,)]
    notes = " ".join(result.notes)
    assert re.search(f"Not stored: V=1.*{cause}", notes)
    assert "No feasible config is left" not in notes


@pytest.mark.soak
def test_a_range_search_stops_when_the_machine_keeps_failing(db, in_workers):
    in_workers("os.kill(os.getpid(), signal.SIGKILL)")
    space = tuner.Space(
        "doubling",
        source=VARIANTS["source"],
        dims={"n": 64},
        params={"V": range(2), "W": range(8)},
        constraints=[lambda V, W: V or not W],
        buffers=[tuner.Buffer("y", "out", ["n"]), tuner.Buffer("x", "in", ["n"])],
        launches=[tuner.Launch("twice", args=["y", "x", "n"], global_size="n")],
        reference=lambda x: 2 * x,
        any_size=True,
    )
    with pytest.raises(tuner.CltuneError, match=r"(?s)Killed.*Trials stored so far are kept"):
        tuner.search(space, size="8..64", trials=24, objective="kernel")
    assert sql(db, "SELECT config ->> 'V' FROM trials") == [(0,)]


def test_a_crash_that_the_first_release_stored_is_tried_again(db):
    tune()
    sql(
        db, "UPDATE trials SET status = 'crash', time_ms = NULL, plan_key = substr(plan_key, 1, 33)"
    )
    sql(db, "UPDATE runs SET check_key = 'of release 0.1'")
    assert [trial.right for trial in tune().trials] == [True, True]


MACROS = """__kernel void twice(__global float *y, __global const float *x, int n)
{
    #pragma unroll UNROLL
    for (int k = 0; k < 1; k++)
        y[get_global_id(0)] = FACTOR * x[get_global_id(0)];
}
"""


@pytest.mark.parametrize("kind", ["source", "template"])
def test_an_error_inside_a_parameters_macro_shows_the_users_line(tmp_path, kind):
    path = tmp_path / "my kernel.cl"
    text = re.sub("UNROLL|FACTOR", r"${\g<0>}", MACROS) if kind == "template" else MACROS
    path.write_text(("## A comment of Mako's" if kind == "template" else "") + "\n" + text)
    result = tune(
        **{"source": None, kind: path},
        params={"UNROLL": [1, "nonsense"], "FACTOR": ["2", "1.5.2"]},
        constraints=[lambda UNROLL, FACTOR: UNROLL == 1 or FACTOR == "2"],
        local_size=8,
    )
    messages = sorted(trial.message for trial in result.trials if not trial.right)
    assert [message.partition(":")[0] for message in messages] == [
        f"{path.name}, line {n}" for n in (4, 6)
    ]
    assert ["#pragma unroll" in messages[0], "* x[get_global_id(0)];" in messages[1]] == [
        True,
        True,
    ]
    assert not any(re.search(r"Spelling|tempfile", message) for message in messages)


@pytest.mark.parametrize(
    "line",
    [
        "1:3:7: error: bad",
        "<kernel>:3:7: error: bad",
        "<program source>:3:7: error: bad",
        "/tmp/comgr-1a2b/input/CompileSource:3:7: error: bad",
        r"C:\Users\A B\Temp\OCL1T1.cl:3:7: error: bad",
        '"/tmp/OCL1.cl", line 3: error: bad',
        "error: /a b/t.cl:3:7 <Spelling=<scratch space>:9:1>: bad",
        "input.cl:1:11: error: bad",
    ],
)
def test_each_compilers_form_of_a_position(line):
    from tuner.opencl.program import first_message

    source = "#define P 1\n// from own.cl, line 1\nint x = P;\n"
    assert (
        first_message(f"Build on <x>:\n{line}\n", source)
        == "own.cl, line 1: error: bad\n    int x = P;"
    )


def test_a_home_that_cannot_be_written(tmp_path):
    (tmp_path / "home").touch()
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("XDG_", "POCL_"))}
    environment["HOME"] = str(tmp_path / "home")
    done = subprocess.run(
        [*CLTUNE, "search", *MANY], env=environment, capture_output=True, text=True
    )
    assert done.returncode in (1, 2)
    assert re.search(r"cannot write its cache in .*home.*Set HOME", done.stderr)
    assert "apt-get" not in done.stderr


@pytest.mark.parametrize("kept", [40, 5000])
def test_a_database_that_is_cut_short(device, db, kept):
    store(db, "add", device, "8x8", ({}, 1.0))
    db.write_bytes(db.read_bytes()[:kept])
    for call in (lambda: tuner.best("add"), tune):
        with pytest.raises(tuner.CltuneError, match="damaged or cut short"):
            call()
    assert db.stat().st_size == kept


def test_rusticl_without_its_variable(monkeypatch):
    import pyopencl as cl

    class Rusticl:
        name = "rusticl"

        def get_devices(self):
            return []

    monkeypatch.delenv("RUSTICL_ENABLE", raising=False)
    monkeypatch.setattr(cl, "get_platforms", lambda: [Rusticl()])
    with pytest.raises(
        tuner.CltuneError, match="Rusticl is installed, but RUSTICL_ENABLE is not set"
    ):
        tuner.devices()


def test_quick_presses_of_ctrl_c(db):
    with start(*MANY, "--trials", "5000", process_group=0) as search:
        wait_until(lambda: stored_trials(db) > 3)
        while search.poll() is None:
            search.send_signal(signal.SIGINT)
            time.sleep(0.01)
        printed, messages = search.communicate()
    assert (search.returncode, messages.splitlines()[-1]) == (130, "Interrupted.")
    assert "Traceback" not in messages
    assert "Winner" in printed


def test_ctrl_c_while_the_libraries_load(tmp_path):
    (tmp_path / "click.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    ended = cltune("spaces", status=130, env={"PYTHONPATH": str(tmp_path)})
    assert ended.stderr == "Interrupted.\n"
