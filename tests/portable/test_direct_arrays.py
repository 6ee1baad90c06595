"""Direct arrays, frames in flight and two devices, with this system's driver and compiler."""

from dataclasses import replace

import numpy as np
import pytest
from headers import run_in_main
from several import list_a_cpu_and_a_gpu, numbers, smoothed, smoothing
from support import TARGET, store

import tuner

N = 2_400_011
CALLS = """{
    const size_t n = %(n)d, bytes = n * sizeof(cl_int);
    %(p)s_state state;
    OK(%(p)s_create(&state, context, device, (long long)n));
    cl_int *own[] = {%(p)s_alloc(&state, bytes), %(p)s_alloc(&state, bytes + 8)};
    cl_int *plain[] = {(cl_int *)malloc(bytes), (cl_int *)malloc(bytes)};
    REQUIRE(own[0] && own[1] && (uintptr_t)own[0] %% 4096 == 0 && %(p)s_alloc(&state, 1));
    REQUIRE(!%(p)s_alloc(&state, (size_t)-1) && !%(p)s_alloc(NULL, 1));
    for (int turn = 0; turn < 5; turn++) {
        cl_int *x = turn & 1 ? plain[0] : own[0], *y = turn & 2 ? plain[1] : own[1] + 2;
        for (size_t i = 0; i < n; i++)
            x[i] = (cl_int)(i %% 1009) + turn;
        OK(%(p)s_run(&state, x, y, 3));
        for (size_t i = 1; i + 1 < n; i++)
            REQUIRE(y[i] == 3 * (x[i - 1] + x[i] + x[i + 1]));
        const cltune_plan *ran = &state.own->running;
        printf("%%d%%d ", ran->memory_in == CLTUNE_map, ran->memory_out == CLTUNE_map);
        REQUIRE(ran->chunks == (turn %% 4 == 0 && state.own->is_discrete ? 4 : 1));
    }
    RETURNS(CL_INVALID_HOST_PTR, %(p)s_free(&state, plain[0]));
    OK(%(p)s_free(&state, own[0]));
    OK(%(p)s_free(&state, NULL));
    OK(%(p)s_release(&state));
    free(plain[0]);
    free(plain[1]);
}"""


def test_a_header_picks_its_strategies_by_the_arrays(device, tmp_path):
    space, gpu = smoothing(), replace(device, kind="dgpu")
    # Its split is then trusted, so page-locked arrays go in chunks.
    space.origin = "add"
    headers = {"own": (device, N), "locked": (gpu, N), "any": (device, "any")}
    for name, (each, size) in headers.items():
        request = {"device": each, "size": size, "name": name, "db": tmp_path / f"{name}.db"}
        store(request["db"], space, each, N, ({"memory_in": "map", "memory_out": "map"}, 1.0))
        tuner.export(space, out=tmp_path / f"{name}.h", **request)
    code = "\n".join(CALLS % {"n": N, "p": name} for name in headers)
    language = "c" if TARGET or device.kind != "cpu" else "asan"
    printed = run_in_main(tmp_path, language, device, headers, code, leaks=language == "asan")
    assert printed.split() == ["00", "10", "01", "11", "00"] * 3


@pytest.mark.skipif(not TARGET, reason="tests/runtime does more")
def test_page_locked_arrays_in_calls_streams_and_shares(device, db, monkeypatch):
    space, n = smoothing(), 100_003
    for each in list_a_cpu_and_a_gpu(device, monkeypatch):
        store(db, space, each, n, ({}, 1.0))
    smooth = tuner.load(space, device="gpu")
    x = numbers(n, empty=smooth.empty)
    results = [smooth(x), *smooth.map([x] * 4)]
    with smooth.stream(n, depth=2) as stream:
        for _ in range(2):
            with stream.write() as lent:
                lent[...] = x
        while stream.pending:
            with stream.read() as result:
                results.append(result.copy())
    results.append(tuner.load(space, device="cpu+gpu", config={"share": 0.5})(x))
    np.testing.assert_array_equal(results, [smoothed(x)] * 8)
