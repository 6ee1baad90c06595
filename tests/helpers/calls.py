"""Runs a space's baseline in every way that a winner can be called, with no search."""

import numpy as np
import pyopencl.array as cla
from headers import RESIDENT, run_headers

import tuner
from tuner.codegen.plan_text import as_header, as_json, as_kernel
from tuner.opencl.device_arrays import DeviceQueue
from tuner.opencl.program import Program
from tuner.opencl.runner import Runner
from tuner.runtime import checks
from tuner.runtime.query import Found, Query
from tuner.space.layout import Layout
from tuner.space.problem import Problem
from tuner.space.scalars import take_scalars


def skip_checks(monkeypatch):
    """For a test that compares each result itself. Each check of `load` would need a worker."""
    monkeypatch.setattr(checks.CheckedLookup, "_check", lambda *_: checks.Verdict())


def plans(problem, strategies):
    for name in strategies:
        yield name, problem.plan({**problem.baseline, "memory_in": name, "memory_out": name})


def in_python(space, queue, device, strategies, rounds):
    """Yields a label, a round of arrays and scalars, and its outputs. Inputs must stay the same."""
    problem = Problem(space, space.size(), device, "call")
    program = Program(queue, problem.plan(problem.baseline))
    for name, plan in [*plans(problem, strategies), ("resident", problem.plan(problem.baseline))]:
        runner = Runner(queue, 1)
        program.check(plan)
        for given in rounds:
            scalars = take_scalars(space.scalars, dict(given))
            arrays = {
                b.name: given.get(b.name, np.zeros(b.shape, b.dtype)).copy()
                for b in problem.buffers
            }
            if name == "resident":
                arrays = _on_device(runner, program, plan, arrays, scalars)
            else:
                runner.call(program.given(scalars), plan, arrays)
            for buffer in (b for b in problem.buffers if b.role == "in"):
                np.testing.assert_array_equal(arrays[buffer.name], given[buffer.name])
            outputs = tuple(arrays[b.name] for b in problem.buffers if b.is_output)
            yield name, given, outputs if outputs[1:] else outputs[0]
        runner.release()


def _on_device(runner, program, plan, arrays, scalars):
    queue = DeviceQueue(runner.unchunked)
    resident = {name: cla.to_device(queue.queue, array) for name, array in arrays.items()}
    layouts = {name: Layout.in_c_order(x.shape, x.dtype) for name, x in arrays.items()}
    queue.run(queue.bind(program, plan, resident, layouts), scalars)
    return {name: array.get() for name, array in resident.items()}


def in_c(space, folder, device, strategies, rounds, language="c"):
    """As `in_python`, through an exported header for each strategy, and one for `enqueue`."""
    problem = Problem(space, space.size(), device, "call")
    query = Query(space, problem.size, device, None)
    for name, plan in plans(problem, strategies):
        config = {**problem.baseline, "memory_in": name, "memory_out": name}
        found = Found(config, "default", device, problem.size, "call")
        (folder / f"{name}.h").write_text(as_header(query, found, name))
        assert plan.source in as_kernel(query, found, plan)
        assert '"launches"' in as_json(query, found, plan)
    # This one picks its config at run time. With nothing stored, that is the baseline.
    request = {"device": "all", "name": RESIDENT, "db": folder / "empty.db"}
    tuner.export(space, out=folder / f"{RESIDENT}.h", **request)
    names = [*strategies, RESIDENT]
    for (name, turn), outputs in run_headers(folder, language, problem, names, rounds).items():
        yield f"{name} in {language}", rounds[turn], outputs


def everywhere(space, queue, device, strategies, rounds, folder, language="c"):
    yield from in_python(space, queue, device, strategies, rounds)
    yield from in_c(space, folder, device, strategies, rounds, language)
