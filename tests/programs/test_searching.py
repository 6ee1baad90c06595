"""`cltune search` on a program and on a recording, and what is then exported."""

import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from scenes import search
from support import CLTUNE, ROOT, cltune, sql

from tuner.frontends.capture.signature import LeftAloneError, signature_of
from tuner.programs import layer

PROGRAMS = ROOT / "benchmarks" / "programs"


def test_a_program_is_searched_run_compared_and_exported(scenes, variants_win, db, tmp_path):
    searched = cltune("search", "--trials", 2, "--verbose", "--", *scenes.command("plain"))
    text = searched.stdout
    assert "scenes:sums: 1 tried, best" in searched.stderr
    assert text.index("Sampler") < text.index("\nProgram ") < text.index("Winners on")
    for part in ("sums at 4096", "Kernels ", "Program ", "changed nothing", "cltune run -- "):
        assert part in text
    assert scenes.outcomes("plain") == ["runs"]
    assert "runs" in scenes.outcomes("plain 5000 7")
    assert sql(db, "SELECT space, size FROM searches") == [("scenes:sums", "global_x=4096")]
    assert "scenes:sums" in cltune("compare", "--space", "scenes:sums").stdout

    recording = os.path.expanduser(text.rpartition("Recorded")[2].strip())  # noqa: PTH111
    for number, space in enumerate([recording, "scenes"]):
        cltune("report", "--space", space, "--out", f"{number}.html")
        assert "scenes:sums" in (tmp_path / f"{number}.html").read_text()
    said = cltune("export", "--space", "scenes:sums", "--format", "cl", status=2).stderr
    assert "give the recording's folder" in said
    assert "is a recording" in cltune("best", "--space", recording, status=2).stderr

    cltune("export", "--space", recording, "--format", "layer", "--out", "tuned")
    cltune("export", "--space", recording, "--format", "layer", "--out", "tuned")
    shutil.rmtree(scenes.winners.path)
    library = (tmp_path / "tuned").rename(tmp_path / "moved") / layer.LIBRARY
    done = scenes.output("plain", os.environ | {"OPENCL_LAYERS": library, "CLTUNE_VERBOSE": "1"})
    assert (done.stdout, done.stderr[-5:]) == (scenes.output("plain").stdout, "runs\n")
    said = cltune("export", "--space", recording, "--format", "cl", status=1).stderr
    assert "has a winner yet" in said


def test_exported_kernels_run_as_their_comments_say(scenes, queue):
    import pyopencl as cl

    script = f"{scenes.program} plain; {scenes.program} plane"
    cltune("capture", "--out", "both", "--", "sh", "-c", script)
    scenes.install("plain")
    scenes.install("plane", vector=4, local_x=4, local_y=2)
    text = cltune("export", "--space", "both", "--format", "cl").stdout
    assert "the global size (((x + 7) / 8 + 15) / 16 * 16)," in text
    assert "the local size (16), and no offset" in text
    assert "then your old global offset" in text
    program = cl.Program(queue.context, text).build()
    assert {kernel.function_name for kernel in program.all_kernels()} == {"sums", "plane"}

    x, values = 1000, np.arange(1000, dtype="i4")
    flags = cl.mem_flags.COPY_HOST_PTR
    given, out = (cl.Buffer(queue.context, flags, hostbuf=values) for _ in range(2))
    grid = ((x + 7) // 8 + 15) // 16 * 16
    program.sums(queue, (grid,), (16,), given, out, *np.int32([x, 3, x]))
    cl.enqueue_copy(queue, result := np.empty_like(values), out)
    assert result.tolist() == (1 + values % 1009 + 2 * values % 1009).tolist()
    for out in ("both", "both/tallies"):
        cltune("export", "--space", "both", "--format", "layer", "--out", out, status=2)
    cltune("export", "--space", "both", "--format", "cl", "--out", "both/tallies", status=2)


def test_a_recording_is_tuned_on_another_machine(scenes, variants_win):
    folder = scenes.record("plane").folder.rename("copied")
    lines = folder / "tallies.jsonl"
    lines.write_text(lines.read_text().replace('"device": "', '"device": "Another '))
    found = json.loads(cltune("search", "--space", folder, "--trials", 2, "--json").stdout)
    assert [(each["space"], each["gain"]) for each in found["kernels"]] == [("scenes:plane", 2)]
    assert "runs" in scenes.outcomes("plane 1 3")


@pytest.mark.parametrize(
    ("scene", "reason"),
    [
        ("address", "varies from run to run"),
        ("talk", "it prints"),
        ("shared", "shared virtual memory"),
        ("overlap", "in and out overlap in part"),
        ("events", "waits for a user event"),
    ],
)
def test_a_kernel_is_left_alone_with_its_reason(scenes, scene, reason):
    found = search(*scenes.command(scene))
    assert reason in found["kernels"][0]["left_alone"]
    assert not list(scenes.winners.path.glob("*/*"))


def test_a_source_does_not_stand_for_a_binary_that_is_out_of_date(scenes, monkeypatch):
    scenes.output("cache")
    monkeypatch.setenv("OPTIONS", "-DBIAS=5")
    scenes.install("cache")
    assert "binary is out of date" in search(*scenes.command("cache"))["kernels"][0]["left_alone"]
    assert scenes.outcomes("cache") == []


@pytest.mark.soak
def test_ctrl_c_ends_the_recording_and_the_search_goes_on(scenes):
    command = [*CLTUNE, "search", "--trials", "2", "--", *scenes.command("forever")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as process:
        process.stdout.readline()
        os.killpg(process.pid, signal.SIGINT)
        text = process.stdout.read()
    assert process.returncode == 0
    assert "stopped with Ctrl-C" in text
    assert "sums at 4096" in text


def test_an_unknown_strategy_is_refused_before_any_trial(scenes):
    said = cltune("search", "--memory", "fast", "--", *scenes.command("plain"), status=2).stderr
    assert ("use_host" in said, "Tuning" in said) == (True, False)


@pytest.mark.soak
def test_each_strategy_is_measured_for_a_hot_buffer(scenes):
    options = ("--trials", 1, "--memory", "copy,map,use_host")
    found = search(*scenes.command("frames 2000000 0"), options=options)
    buffers = {each["argument"]: each for each in found["buffers"]}
    assert {"in of sums", "out of sums"} <= buffers.keys()
    source = (ROOT / "tests" / "data" / "scenes.c").read_text().splitlines()
    file, line = buffers["in of sums"]["place"].split(":")
    assert (file, "CL_MEM_READ_ONLY, bytes" in source[int(line) - 1]) == ("scenes.c", True)
    assert buffers["in of sums"]["present"] == "copy"
    assert buffers["in of sums"]["ms"].keys() == {"copy", "copy_alloc_host", "map", "use_host"}


def test_what_a_kernel_does_with_each_argument():
    source = """
    typedef struct { float x; int id; } item;
    void add(__global int *to) { *to += 1; }
    __kernel void k(__constant float *a, __global float4 *b, __global item *c, __global int *d,
                    __global float *e, __local int *f, uint n, float g) {
        b[0] = a[n] + e[0];
        c[0].x = g;
        add(d + 1);
    }
    __global int state;
    """
    plain = source.replace("__global int state;", "")
    *memory, local, count, number = signature_of("k", plain, (), ()).parameters
    assert [(each.is_read, each.is_written) for each in memory] == [
        (True, False),
        (False, True),
        (True, True),
        (True, True),
        (True, False),
    ]
    assert memory[2].numbers == {np.dtype("f4"), np.dtype("i4")}
    assert (local.is_local, count.integer, number.integer) == (True, np.dtype("u4"), None)
    with pytest.raises(LeftAloneError, match="global variable"):
        signature_of("k", source, (), ())


@pytest.mark.parametrize(
    ("value", "reason"), [("__LINE__", "__LINE__"), ("__has_feature(x)", "only the compiler")]
)
def test_a_source_that_a_variant_would_read_differently_is_left_alone(value, reason):
    source = f"__kernel void k(__global int *out) {{ *out = {value}; }}"
    with pytest.raises(LeftAloneError, match=reason):
        signature_of("k", source, (), ())
    assert signature_of("k", f"// {value}\n" + source.replace(value, "1"), (), ())


def ffmpeg():
    words = "-y -v error -init_hw_device opencl=ocl:0.0 -filter_hw_device ocl -f lavfi -i"
    chain = "format=yuv420p,hwupload,avgblur_opencl,hwdownload,format=yuv420p"
    film = "testsrc2=size=160x120:rate=5:duration=1"
    return ["ffmpeg", *words.split(), film, "-vf", chain, "-f", "rawvideo", "out.bin"]


@pytest.mark.soak
@pytest.mark.parametrize("command", [ffmpeg(), [sys.executable, PROGRAMS / "opencv.py", "out.bin"]])
def test_real_programs_keep_their_outputs(scenes, variants_win, command, monkeypatch):
    monkeypatch.setenv("OPENCV_OPENCL_CACHE_DIR", str(scenes.folder))
    # This also fills OpenCV's cache of binaries.
    subprocess.run(command, check=True)
    expected = (scenes.folder / "out.bin").read_bytes()
    found = search(*command, options=["--trials", 2, "--time", 13])
    assert found["both_ways"]["unused"] == []
    (scenes.folder / "out.bin").unlink()
    assert ".cl runs" in cltune("run", "--verbose", "--", *command, env={}).stderr
    assert (scenes.folder / "out.bin").read_bytes() == expected
