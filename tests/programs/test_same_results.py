"""A search keeps no winner that could change what a program computes, or that slows it down."""

import subprocess
import sys

import pytest
from scenes import search

from tuner.frontends.capture.signature import signature_of
from tuner.frontends.capture.spaces import RecordedKernel
from tuner.programs import comparing, layer, recorder
from tuner.programs.winners import Winner
from tuner.tuning.search import Search

SCRIPT = """
import sys, zlib, numpy as np, pyopencl as cl
queue = cl.CommandQueue(cl.create_some_context(False))
program = cl.Program(queue.context, open("k.cl").read()).build()
for n in map(int, sys.argv[2:]):
    x = np.random.default_rng(0).random(n, "f4") if sys.argv[1] == "noise" else np.ones(n, "f4")
    given, out = (cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=x) for _ in "io")
    cl.Kernel(program, "k")(queue, (n,), (64,), given, out)
    cl.enqueue_copy(queue, x, out)
    print(zlib.crc32(x))
"""
SUMS = """
__kernel void k(__global const float *x, __global float *y) {
    float sum = 0;
    for (int k = 0; k < 512; k++) sum += x[get_global_id(0) / 512 * 512 + k];
    y[get_global_id(0)] = sum;
}
"""
ROUNDS = "__kernel void unused(__global const float *y, __global int *z) { z[0] = 1000 * y[0]; }"


@pytest.fixture
def program_of(scenes):
    """Gives the command of a program that launches the kernel `k` at some sizes."""

    def command(source, data="noise", sizes=(4096,)):
        (scenes.folder / "app.py").write_text(SCRIPT)
        (scenes.folder / "k.cl").write_text(source)
        return [sys.executable, "app.py", data, *map(str, sizes)]

    return command


@pytest.fixture
def spoil(monkeypatch):
    """Puts a fault into each winner's source."""
    real = Winner.of

    def replace(right, wrong):
        def with_a_fault(*arguments):
            winner = real(*arguments)
            assert right in winner.source
            return Winner(**{**vars(winner), "source": winner.source.replace(right, wrong)})

        monkeypatch.setattr(Winner, "of", with_a_fault)

    return replace


def stored(scenes):
    return list(scenes.winners.path.glob("*/*.cl"))


def test_a_variant_that_is_wrong_at_a_ragged_edge_never_runs(scenes, variants_win, spoil):
    spoil("const int end_x = ", "const int end_x = ~3 & ")
    (kernel,) = search(*scenes.command("plain"))["kernels"]
    assert "wrong on another launch" in kernel["left_alone"]
    assert not stored(scenes)


@pytest.mark.soak
def test_a_race_at_one_size_withdraws_the_winners_of_all(
    scenes, variants_win, program_of, monkeypatch
):
    # One stalled launch would leave the other size too small a share to be tuned.
    monkeypatch.setattr(recorder, "LEAST_SHARE", 0)
    source = """
    __kernel void k(__global const int *x, __global int *y) {
        y[get_global_id(0)] = x[get_global_id(0)] + (get_global_size(0) > 5000 ? (ulong)y >> 4 : 0);
    }"""
    search(*program_of(source))
    assert stored(scenes)
    # The steady size is the hotter one, so its turn comes first.
    monkeypatch.setattr(Search, "run", lambda *_: pytest.fail("No size is worth a search."))
    found = search(*program_of(source, sizes=[4096] * 12 + [16384]))
    assert ["varies from run to run" in x["left_alone"] for x in found["kernels"]] == [True, True]
    assert not stored(scenes)


def test_winners_with_which_the_program_fails_are_withdrawn(scenes, variants_win):
    scenes.install("other_group")
    found = search(*scenes.command("picky"))
    assert "ended with the status 3. So they were all withdrawn" in found["notes"][0]
    assert not stored(scenes)


def test_winners_with_which_the_program_reads_other_data_are_withdrawn(
    scenes, variants_win, monkeypatch
):
    real = comparing.Comparison.gain

    def after_a_fault(*arguments):
        for file in stored(scenes):
            file.write_text(file.read_text().replace("1009", "1013"))
        return real(*arguments)

    monkeypatch.setattr(comparing.Comparison, "gain", after_a_fault)
    assert "read other data from the device" in search(*scenes.command("plain"))["notes"][0]
    assert not stored(scenes)


@pytest.mark.soak
def test_a_winner_that_is_slower_in_the_program_is_withdrawn(scenes, variants_win, monkeypatch):
    monkeypatch.setattr(comparing, "_SLOWER", 0)
    (kernel,) = search(*scenes.command("plain"))["kernels"]
    assert kernel["left_alone"] == "its winner was slower inside the program"
    assert not stored(scenes)


@pytest.mark.soak
def test_floats_keep_their_bits_for_good_after_an_exact_search(variants_win, program_of):
    for options, is_exact in (([], False), (["--exact"], True), ([], True)):
        (kernel,) = search(*program_of(SUMS), options=["--trials", 2, *options])["kernels"]
        assert (kernel["exact"], "vector_loop" in kernel["config"]) == (is_exact, not is_exact)


@pytest.mark.soak
def test_floats_keep_their_bits_if_any_kernel_makes_integers_of_them(variants_win, program_of):
    assert search(*program_of(SUMS + ROUNDS))["kernels"][0]["exact"]


@pytest.mark.parametrize(
    ("parameters", "statement", "does"),
    [
        ("__global float *x, __global int *y", "*y = *x", True),
        ("__global uchar *x, __global uchar *y", "*y = *(__global float *)x", True),
        ("read_only image2d_t x, __global int *y", "*y = read_imagef(x, (int2)0).x", True),
        ("__global uchar *x, __global uchar *y", "*y = 0.5f * *x", False),
        ("__global int *x, __global float *y", "*y = *x", False),
    ],
)
def test_which_kernels_make_integers_of_floats(parameters, statement, does):
    source = f"__kernel void k({parameters}) {{ {statement}; }}"
    assert signature_of("k", source, (), ()).turns_floats_into_integers == does


def test_an_exact_vector_keeps_its_bits_on_other_data(scenes, program_of):
    source = """
    __kernel void k(__global const float *x, __global float *y) {
        float light = x[get_global_id(0)];
        y[get_global_id(0)] = pow(1 - exp(-light), 1 / 2.2f) + sin(light);
    }"""
    program = recorder.Program(program_of(source, "ones"))
    recording, _ = recorder.capture(program, "recording", 120, 1, subprocess.DEVNULL, print)
    kernel = RecordedKernel(recording, recording.kernels[0], scenes.device)
    scenes.winners.replace(kernel, [scenes.winner(kernel, vector=8, local_x=8)])
    environment = layer.environment(scenes.winners.path) | {"CLTUNE_VERBOSE": "1"}
    tuned = subprocess.run(program_of(source), env=environment, capture_output=True)
    assert tuned.stderr.endswith(b" runs\n")
    assert tuned.stdout == subprocess.check_output(program_of(source))


@pytest.mark.soak
def test_an_exact_winner_is_checked_on_more_than_a_test_card(variants_win, program_of, spoil):
    source = """
    __kernel void k(__global const float *x, __global float *y) {
        y[get_global_id(0)] = fabs(x[get_global_id(0)]);
    }"""
    spoil("fabs(", "ceil(")
    (kernel,) = search(*program_of(source, "ones"), options=["--trials", 2, "--exact"])["kernels"]
    assert "wrong on another launch" in kernel["left_alone"]
