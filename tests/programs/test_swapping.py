"""The layer runs a winner only where its conditions hold, and the program notices nothing else."""

import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from scenes import DEMANDING, Scenes, nvidia_loader
from support import CLTUNE, cltune, soak_except

from tuner.programs import layer

RUNS = ["runs"]


def test_a_winner_runs_at_the_sizes_that_it_covers(scenes):
    scenes.install("plain")
    for scene in ("plain", "plain 4093 7", "plain 1030", "plain 70001", "parts", "hidden"):
        assert scenes.outcomes(scene) == RUNS, scene
    for scene in ("steps", "clone", "threads"):
        assert scenes.outcomes(scene) == RUNS, scene
    assert scenes.outcomes("children") == 2 * RUNS
    assert scenes.outcomes("plain 900") == ["was tuned for a larger or differently shaped launch"]


def test_the_original_runs_where_a_launch_breaks_a_condition(scenes):
    scenes.install("plain")
    overlap = ["needs arguments that do not overlap"]
    assert scenes.outcomes("in_place") == overlap
    assert scenes.outcomes("overlap", is_a_race=True) == overlap
    assert scenes.outcomes("one_array", is_a_race=True) == overlap
    assert scenes.outcomes("offset") == ["is for launches with no offset"]
    other_group = ["is for another local size or number of axes"]
    assert scenes.outcomes("other_group") == scenes.outcomes("any_group") == other_group
    assert scenes.outcomes("shared") == [
        "needs each argument to be set with clSetKernelArg, with no error"
    ]
    assert scenes.under_the_layer("rebuilt").stderr == (
        "cltune: sums has no winner for this source and these build options. Search again.\n"
    )


def test_a_winner_that_was_tuned_in_place_also_serves_two_buffers(scenes):
    scenes.install("in_place", local_x=16, vector=4)
    assert scenes.outcomes("in_place") == scenes.outcomes("plain") == RUNS
    assert scenes.outcomes("overlap", is_a_race=True) == ["needs arguments that do not overlap"]


def test_constants_must_have_their_values(scenes):
    scenes.install("plain", constant_sizes=True)
    other = "is for other values of its integer arguments"
    assert scenes.outcomes("plain") == RUNS
    assert scenes.outcomes("plain 4096 51") == scenes.outcomes("plain 4095") == [other]
    assert scenes.outcomes("steps") == ["runs", other]


def test_an_argument_that_changed_in_the_recording_is_no_constant(scenes):
    scenes.install("steps", constant_sizes=True)
    assert scenes.outcomes("plain 4096 3") == RUNS
    assert scenes.outcomes("plain 4095") == ["is for other values of its integer arguments"]


def test_a_winner_without_constants_serves_the_other_values(scenes):
    kernel, _ = scenes.kernel("plain")
    winners = [scenes.winner(kernel, local_x=16, constant_sizes=has) for has in (True, False)]
    special, general = scenes.winners.replace(kernel, winners)
    assert f"{special.name} runs" in scenes.under_the_layer("plain").stderr
    assert f"{general.name} runs" in scenes.under_the_layer("plain 4096 51").stderr


def test_the_source_its_includes_and_its_options_must_be_the_same(scenes, monkeypatch, tmp_path):
    (folder := tmp_path / "headers").mkdir()
    (folder / "outer.h").write_text('#pragma once\n#include "inner.h" // BIAS\n#include "outer.h"')
    (folder / "inner.h").write_text("#define BIAS (SHIFT + 2)\r\n")
    monkeypatch.setenv(
        "PREAMBLE", '/*\n#include NOTHING */\n#include "outer.h"\n#include <outer.h>'
    )
    monkeypatch.setenv("OPTIONS", "-I headers -DSHIFT=3")
    scenes.install("plain")
    assert scenes.outcomes("plain") == RUNS
    folder = folder.rename("moved")
    monkeypatch.setenv("OPTIONS", "-DSHIFT=3  -Imoved")
    assert scenes.outcomes("plain") == RUNS

    monkeypatch.setenv("OPTIONS", "-DSHIFT=4 -Imoved")
    assert scenes.outcomes("plain") == []
    monkeypatch.setenv("OPTIONS", "-DSHIFT=3 -Imoved")
    (folder / "inner.h").write_text("#define BIAS (SHIFT + 9)\r\n")
    assert scenes.outcomes("plain") == []


def test_options_that_the_driver_takes_from_the_environment_count(scenes, monkeypatch):
    scenes.install("plain")
    monkeypatch.setenv("POCL_EXTRA_BUILD_FLAGS", "-DBIAS=4")
    assert scenes.outcomes("plain") == []


def test_a_launch_inside_a_callback_does_not_wait_for_a_build(scenes):
    scenes.install("plain")
    assert scenes.outcomes("callback") == ["cannot be built inside a callback"]
    recording = scenes.record("callback", seconds=30)
    assert (recording.ending, recording.kernels[0].count) == ("", 1)


def test_a_winner_of_another_driver_or_a_damaged_one_does_not_run(scenes):
    file = scenes.install("plain")
    text = file.read_text()
    assert scenes.outcomes("plain") == RUNS
    (binary,) = file.parent.glob("*.bin")
    binary.write_bytes(binary.read_bytes()[:-99])
    assert scenes.outcomes("plain") == RUNS

    file.write_text(re.sub("(// device .*)", r"\1.1", text))
    assert scenes.outcomes("plain") == ["is for another device or driver"]
    file.write_text(text + "no C")
    assert scenes.outcomes("plain") == ["was refused by the driver"]
    file.write_text(text.replace("new_local=16", "new_local=32"))
    assert scenes.outcomes("plain") == ["was refused by the driver"]
    for damaged in (
        "",
        text[:150],
        text.replace("format 1", "format 2"),
        text.replace("read", "x"),
    ):
        file.write_text(damaged)
        assert scenes.outcomes("plain") == []


def test_the_program_sees_its_own_events_and_errors(scenes):
    scenes.install("plain")
    assert "runs" in scenes.outcomes("events")
    assert "waits: 1, command: 11f0, arguments: 4" in scenes.under_the_layer("events").stdout


@pytest.mark.parametrize(
    ("scene", "others", "config"),
    [
        ("plane", ["plane 1 3", "plane 1 12"], {"vector": 8, "local_x": 2, "local_y": 4}),
        ("plane", ["plane 1 3"], {"swap_axes": "xy", "merge_x": 4, "local_x": 4, "local_y": 2}),
        ("offset", ["plain", "offset 5000"], DEMANDING),
        ("any_group", ["any_group 5001"], {"merge_x": 2, "strided_x": True}),
        ("plain", ["plain 5001 9"], {"split_sum": 4, "local_x": 8}),
        ("local", ["local 8192"], {"merge_x": 4}),
        ("images", [], {"merge_x": 2, "local_x": 8, "local_y": 4}),
        ("linked", ["linked 5001"], DEMANDING),
    ],
)
def test_each_kind_of_launch_gives_the_same_result(scenes, scene, others, config):
    scenes.install(scene, **config)
    for each in (scene, *others):
        assert scenes.outcomes(each) == RUNS, each


def test_a_cached_binary_stands_for_its_source(scenes, tmp_path):
    scenes.output("cache")
    scenes.install("cache")
    assert scenes.outcomes("cache") == RUNS
    # The layer also learns of a binary that is cached later.
    (tmp_path / "cache.bin").unlink()
    for file in (scenes.winners.path / "binaries").iterdir():
        file.unlink()
    assert scenes.outcomes("cache") == scenes.outcomes("trusted_cache") == RUNS
    shutil.rmtree(scenes.winners.path / "binaries")
    assert scenes.outcomes("cache") == []


def test_the_flag_that_the_layer_adds_is_hidden_from_the_program(scenes, tmp_path):
    buffers = next(each for each in scenes.record("frames").buffers if "write" in each.transfers)

    def flagged():
        from tuner.programs.recorder import Program

        shutil.rmtree(folder := tmp_path / "counts", ignore_errors=True)
        folder.mkdir()
        recording, _ = Program(scenes.command("frames")).record(
            folder, 60, subprocess.DEVNULL, winners=scenes.winners.path
        )
        return [each.key for each in recording.buffers if each.swapped]

    scenes.winners.set_flag(buffers, True)
    assert flagged() == [buffers.key]
    assert scenes.outcomes("frames") == []
    scenes.winners.set_flag(buffers, False)
    assert flagged() == []


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="The loader's wheel is for x86-64")
def test_it_works_under_the_loader_of_the_cuda_toolkit(scenes, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", nvidia_loader())
    assert nvidia_loader() in subprocess.check_output(["ldd", scenes.program], text=True)
    scenes.install("plain")
    assert scenes.outcomes("plain") == scenes.outcomes("threads") == RUNS
    assert [each.count for each in scenes.record("children").kernels] == [10]
    # Containers name their drivers in this variable, and have no folder of them.
    monkeypatch.setenv("OCL_ICD_VENDORS", "/no/such/folder/")
    monkeypatch.setenv("OCL_ICD_FILENAMES", "libmissing.so:libpocl.so.2")
    assert scenes.outcomes("plain") == RUNS


def test_a_layer_that_is_listed_twice_sees_each_call_once(scenes):
    scenes.install("plain")
    environment = layer.environment(scenes.winners.path) | {"CLTUNE_VERBOSE": "1"}
    environment["OPENCL_LAYERS"] += ":" + environment["OPENCL_LAYERS"]
    assert scenes.output("plain", environment).stderr.count("runs") == 1


@pytest.mark.parametrize("sanitizer", soak_except(["address,undefined", "thread"]))
def test_the_layer_is_clean_under_a_sanitizer(scenes, sanitizer, tmp_path, monkeypatch):
    flags = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    every = ("threads", "events", "children", "images", "frames", "overlap", "steps", "linked")
    files = [scenes.install(scene) for scene in ("plain", "linked", "cache")]
    checked = Scenes(Scenes.built(tmp_path, *flags), tmp_path, scenes.device)
    monkeypatch.setenv("CC", " ".join(["cc", "-g", *flags]))
    # The driver leaks and races by itself. So a report counts if the layer is where it starts.
    monkeypatch.setenv("ASAN_OPTIONS", f"exitcode=0:log_path={tmp_path}/report")
    monkeypatch.setenv("TSAN_OPTIONS", f"exitcode=0:log_path={tmp_path}/report")
    for scene in (*every, "cache", "callback"):
        assert not checked.record(scene).ending, scene
        assert "runtime error" not in checked.under_the_layer(scene).stderr
    assert all(any(file.parent.glob("*.bin")) for file in files)
    reports = "".join(path.read_text() for path in tmp_path.glob("report.*"))
    assert re.findall(r"^ *#[01] .*templates/layer/.*", reports, re.M) == []
    assert "ERROR: AddressSanitizer" not in reports


# `cltune run`


def test_run_hands_over_the_streams_the_status_and_the_signals(scenes):
    scenes.install("plain")

    def run(script, **options):
        command = [*CLTUNE, "run", "--", "sh", "-c", script]
        return subprocess.run(command, capture_output=True, text=True, **options)

    done = run(f"cat; echo error >&2; {scenes.program} plain; exit 7", input="text\n")
    assert (done.returncode, done.stderr) == (7, "error\n")
    assert done.stdout == "text\n" + scenes.output("plain").stdout
    assert run("kill -PIPE $$").returncode == -signal.SIGPIPE
    bare = {name: os.environ[name] for name in ("PATH", "CLTUNE_DB", "XDG_CACHE_HOME")}
    assert run('echo "[$LC_CTYPE]"', env=bare).stdout == "[]\n"
    verbose = cltune("run", "--verbose", *scenes.command("plain"), env={})
    assert verbose.stderr.endswith("-general.cl runs\n")


def test_run_starts_the_program_whatever_is_missing(scenes, tmp_path):
    done = cltune("run", "--", *scenes.command("plain"), env={})
    assert done.stdout == scenes.output("plain").stdout
    assert "No program is tuned yet" in done.stderr
    scenes.install("plain")
    done = cltune("run", "--", *scenes.command("plain"), env={"CC": "no-such-cc"})
    assert done.stdout == scenes.output("plain").stdout
    assert "apt-get install gcc" in done.stderr
    (tmp_path / "app").touch()
    assert "write ./app" in cltune("run", "--", "app", status=127, env={}).stderr
    assert "Permission denied" in cltune("run", "--", "./app", status=126, env={}).stderr


def test_run_loads_no_large_library(scenes):
    command = [sys.executable, "-X", "importtime", *CLTUNE[1:], "run", "--", "true"]
    imported = subprocess.run(command, capture_output=True, text=True).stderr
    assert "tuner.programs.layer" in imported
    assert "numpy" not in imported


def test_the_layer_declares_opencl_as_khronos_does(tmp_path):
    own = (layer.SOURCES / "opencl.h").read_text()
    tests = [f"{name} == {value}" for name, value in re.findall(r"(CL_\w+) = (\S+),", own)]
    for place, name in re.findall(r"X\((\d+), [^,]+, (\w+)", own):
        tests.append(f"offsetof(cl_icd_dispatch, {name}) == {place} * sizeof(void *)")
    assert len(tests) > 90
    lines = ["#include <stddef.h>", "#include <CL/cl_layer.h>"]
    lines += [f'_Static_assert({test}, "");' for test in tests]
    command = ["cc", "-DCL_TARGET_OPENCL_VERSION=300", "-fsyntax-only", "-x", "c", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
    sources = layer.SOURCES.glob("*.c")
    subprocess.run(["cc", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", *sources], check=True)
