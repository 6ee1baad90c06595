"""`cltune capture`: what the layer records, its limits, and programs that end badly."""

import json
import re
import shutil
import signal
import stat
import subprocess
import sys

import numpy as np
import pytest
from support import CLTUNE, cltune

from tuner.frontends.capture.recording import Origin, Recording


def test_a_recording_has_the_launches_and_their_data(scenes):
    recording = scenes.record("parts")
    (launches,) = recording.kernels
    assert (launches.kernel, launches.count, launches.varying) == ("sums", 5, frozenset())
    assert (launches.global_size, launches.local_size) == ((4096,), (64,))
    assert launches.seconds > 0
    assert "__kernel void sums" in recording.source(launches)[0]
    first, later = recording.samples(launches)
    values = np.arange(8192) * 7919 % 10007
    given, result = first.memories.values()
    assert given.before is given.after
    assert given.before.view("i4").tolist() == values[:4096].tolist()
    assert result.before.view("i4").tolist() == values[4096:].tolist()
    expected = 1 + (values[:4096, None] * np.arange(50) % 1009).sum(1)
    assert result.after.view("i4").tolist() == expected.tolist()
    assert later.memories[1].before is later.memories[1].after
    assert [each.value for each in first.arguments[2:]] == [b"\0\x10\0\0", b"2\0\0\0"]
    assert stat.S_IMODE(recording.folder.stat().st_mode) == 0o700


@pytest.mark.parametrize(("scene", "count"), [("threads", 200), ("children", 10), ("events", 1)])
def test_each_launch_counts_once(scenes, scene, count):
    assert [each.count for each in scenes.record(scene).kernels] == [count]


def test_memory_that_the_host_may_not_read_is_recorded(scenes):
    kernel, _ = scenes.kernel("hidden")
    assert kernel.sample.memories[0].before.view("i4")[:3].tolist() == [0, 7919, 5831]


def test_capture_shows_the_shares_of_kernels_and_transfers(scenes):
    found = json.loads(
        cltune("capture", "--out", "a", "--json", "--", *scenes.command("frames 99999 1")).stdout
    )
    assert [(each["name"], each["count"]) for each in found["kernels"]] == [("sums", 20)]
    counts = {each["name"]: each["count"] for each in found["transfers"]}
    assert counts == {"write": 20, "read": 20, "create": 4}
    assert sum(each["share"] for each in found["kernels"] + found["transfers"]) == pytest.approx(1)
    text = cltune("capture", "--out", "a", "--", *scenes.command("frames 99999 1"), env={}).stdout
    assert text.startswith(scenes.output("frames 99999 1").stdout + "scenes ran for")
    assert "(write memory)" in text


def test_the_data_stays_within_the_limit(scenes):
    def kept(limit):
        recording = scenes.record("plain 65536 1", disk=limit / 2**30)
        assert recording.kernels[0].count == 5
        return [file.stat().st_size for file in recording.folder.glob("samples/*.bin")]

    # Each of the two buffers has half a MiB.
    assert kept(2**20) == []
    assert kept(3 * 2**20) == [3 * 2**19]
    assert len(kept(2**24)) > 1


def test_a_hot_kernel_takes_the_room_of_a_cold_one(scenes):
    script = f"{scenes.program} plain 65536 1; {scenes.program} other_group 65536 3000"
    cltune("capture", "--out", "a", "--disk", 3 / 2**10, "--", "sh", "-c", script)
    recording = Recording(scenes.folder / "a")
    assert [len(recording.samples(each)) for each in recording.kernels] == [1, 0]


def test_a_program_that_caches_binaries_shows_its_source(scenes):
    scenes.output("cache")
    (launches,) = scenes.record("cache").kernels
    assert (launches.origin, bool(launches.source_key)) == (Origin.BINARY, True)
    # This one fails without its binary.
    recording = scenes.record("trusted_cache")
    assert (recording.kernels[0].source_key, recording.ending) == ("", "")


def test_each_run_reads_its_input_file_again(scenes, tmp_path):
    (tmp_path / "input").write_text("cache\n")
    scenes.output("cache")
    script = f"read scene; {scenes.program} $scene"
    with (tmp_path / "input").open() as given:
        command = [*CLTUNE, "capture", "--out", "a", "--", "sh", "-c", script]
        subprocess.run(command, stdin=given, check=True)
    # Only a second run, which refuses the binary, shows the source.
    (launches,) = Recording(tmp_path / "a").kernels
    assert (launches.origin, bool(launches.source_key)) == (Origin.BINARY, True)


def test_a_program_without_a_launch_gets_a_message(scenes):
    said = cltune("search", "--", "sh", "-c", "exit 3", status=1).stderr
    assert "sh made no OpenCL call that cltune could see. It ended with the status 3." in said
    said = cltune("capture", "--out", "a", "--", *scenes.command("nothing"), status=1).stderr
    assert "started OpenCL, but launched no kernel" in said
    assert "Cannot run no-such-app" in cltune("search", "--", "no-such-app", status=2).stderr
    said = cltune("search", "--", "true", env={"CC": "no-such-cc"}, status=1).stderr
    assert "apt-get install gcc" in said
    assert [path.name for path in scenes.folder.iterdir()] == []


def test_what_was_recorded_before_a_crash_is_kept(scenes):
    recording = scenes.record("crash")
    assert recording.ending == "crashed or was killed (Segmentation fault)"
    assert recording.kernels[0].count == 5
    assert recording.samples(recording.kernels[0])


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_program_that_never_ends_is_stopped(scenes, is_interrupted):
    scenes.record("plain")
    for limit in ["100"] if is_interrupted else ["2", "30"]:
        words = ["capture", "--out", "a", "--time", limit, "--", *scenes.command("forever")]
        with subprocess.Popen([*CLTUNE, *words], stdout=subprocess.PIPE, text=True) as process:
            first = process.stdout.readline()
            if is_interrupted:
                process.send_signal(signal.SIGINT)
            # The pipe closes only once the program has ended too.
            text = process.stdout.read()
        # A checksum follows the launches. On a busy machine, the short limit can come first.
        if re.fullmatch("[0-9a-f]{8}\n", first):
            break
    assert process.returncode == 0
    assert ("with Ctrl-C" if is_interrupted else "was still running") in text
    assert Recording(scenes.folder / "a").kernels[0].count == 5


def test_only_a_recording_is_replaced(scenes, tmp_path):
    def capture(out, scene="plain", status=0):
        return cltune("capture", "--out", out, "--", *scenes.command(scene), status=status).stderr

    capture("deep/a")
    capture("deep/a", "nothing", status=1)
    assert Recording(tmp_path / "deep/a").kernels[0].kernel == "sums"
    capture("deep/a", "local")
    assert Recording(tmp_path / "deep/a").kernels[0].kernel == "reverse"
    (tmp_path / "deep/a/notes.txt").write_text("mine")
    for out in ("deep/a", "deep", "deep/a/notes.txt", "."):
        assert "Name a new folder" in capture(out, status=2)
    assert (tmp_path / "deep/a/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("part", ["recording.json", "tallies", "samples/*.bin", "samples/*.json"])
def test_a_damaged_recording_gets_a_message(scenes, part):
    folder = scenes.record("plain").folder
    for file in folder.glob(part):
        file.write_bytes(file.read_bytes()[:40])
    assert "Cannot read the recording" in cltune("search", "--space", folder, status=2).stderr
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("search", "Give a program"),
        ("search --space add -- true", "one program or one recording"),
        ("search --size 5 -- true", "--size does not apply to a program"),
        ("search --time -1 -- true", "time"),
        ("search --disk 0 -- true", "--disk"),
        ("search --space add --exact", "--exact does not apply to a space"),
        ("export --space add --format layer", "needs a recording"),
    ],
)
def test_a_wrong_request_is_refused(words, message):
    assert message in cltune(*words.split(), status=2).stderr


def test_other_systems_are_told_so(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    for command in ("search", "run", "capture --out a"):
        assert "only on Linux" in cltune(*command.split(), "--", "true", status=2).stderr
