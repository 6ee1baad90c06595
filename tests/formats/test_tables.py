"""Tables as people and their scripts write them."""

import json
import re

import pytest
from foreign import saved
from support import sql

import tuner

NAMES = {"space": "stencil", "device_name": "GTX 1080"}


@pytest.fixture
def read(tmp_path, db):
    """Imports a table. Gives each config's values with its time, or with its status."""

    def imported(text):
        (done,) = tuner.import_(saved(tmp_path, "table.csv", text), **NAMES)
        imported.notes = " ".join(done.notes)
        rows = sql(db, "SELECT config, status, time_ms FROM trials ORDER BY id")
        return [(*json.loads(c).values(), round(ms, 9) if ms else status) for c, status, ms in rows]

    return imported


@pytest.mark.parametrize(
    "text",
    [
        'bx,time_us\n16,"1,250.5"\n32,980\n',
        "bx;time_us\n16;1.250,5\n32;980\n",
        "bx;time_us\n16;1\u00a0250,5\n32;980\n",
        "bx\ttime_us\n16\t1'250.5\n32\t9.8e2\n",
        "bx,time\n16,1.2505 ms\n32,980µs\n",
        "bx,time_ms\n16,1.2505\n32,980 us\n",
        "bx,time,unit\n16,1.2505,ms\n32,980,us\n",
        "bx,time\n,[us]\n16,1250.5\n32,980\n",
        "All times in microseconds, lower is better\nGPU: A100\nbx,time\n16,1250.5\n32,980\n",
        "bx,time_ms\n--,-----\n16,1.2505\n32,0.98\n",
        "# bx,time_ms\n16,1.2505\n32,0.98\n",
        "bx,time_ms\n# warm, time in s\n16,1.2505\n#8,0.5\n32,0.98\n// 4,0.1\n",
        'bx,time_ms\n16,1.2505\n"# 8",0.5\n32,0.98\n',
        "#,bx,time_ms\n1,16,1.2505\n2,32,0.98\n",
        "bx,time_ms\n16,1.2505\n32,0.98\nTotal,2.2305\n",
        "bx,time_ms\n16,1.2505\n32,0.98\n\nMin:,0.98\nAverage,1.1\n,2.2305\nMade by our script\n",
        "id,bx,time_ms\n1,16,1.2505\n2,32,0.98\nSum,48,2.2305\n",
        "bx,latency [us]\n16,1250.5\n32,980\n",
        "time,bx,duration_ms\n12:00:01,16,1.2505\n12:00:02,32,0.98\n",
        "time,bx,elapsed_us\n1767225600.5,16,1250.5\n1767225601.5,32,980\n",
        "bx,ms\n16,1.2505\n32,0.98\n",
        "bx,GpuTimeNs\n16,1250500\n32,980000\n",
        "bx,saxpy (s)\n16,0.0012505\n32,0.00098\n",
        "bx,compile_ms,kernel_ms,total_ms\n16,700,1.2505,3\n32,600,0.98,4\n",
        "bx,min (ms),median (ms),max (ms),std (ms)\n16,1,1.2505,2,0.1\n32,0.5,0.98,3,0.2\n",
        "bx,time_ms,GB/s,Heat (J),speedup,fit\n16,1.2505,80,2,1,0.8125\n32,0.98,99,1,1.3,1.0204\n",
        "bx,time_ms\n16,1.2505\ntime_ms,bx\n0.98,32\n",
    ],
)
def test_each_spelling_gives_the_same_times(read, text):
    assert read(text) == [(16, 1.2505), (32, 0.98)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("bx;time_ms\n1.024;1,5\n16;2.250\n", [(1024, 1.5), (16, 2250)]),
        ('bx,time_ms\n16,0.75\n32,"1,250"\n', [(16, 0.75), (32, 1250)]),
        ("bx;time_ms\n16;0.75\n32;1.250\n64;2\n", [(16, 0.75), (32, 1.25), (64, 2)]),
        ("bx\ttime_ms\n16\t1.250\n32\t12.500\n", [(16, 1.25), (32, 12.5)]),
        ("bx,time_ms\n16,1.250\n32,980\n", [(16, 1.25), (32, 980)]),
        ('group,time_ms\n"16,1",1.5\n"16,10",2\n', [("16,1", 1.5), ("16,10", 2)]),
    ],
)
def test_the_other_numbers_tell_the_decimal_mark(read, text, expected):
    assert read(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("op,time_ms\nsum,1\nmax,2\nTotal,3\n", [("sum", 1), ("max", 2)]),
        ("op,vec,time_ms\nmean,4,1\ntotal,8,2\n", [("mean", 4, 1), ("total", 8, 2)]),
        ("MS,NS,tile_s,latency_us\n2,4,8,1000\n", [(2, 4, 8, 1)]),
        ("sleep_ns,time_steps,time_ms\n100,4,1\n", [(100, 4, 1)]),
        ("runtime,bx,kernel_ms\npocl,16,1\n", [(16, "pocl", 1)]),
        ("bx,compile_time,by,time\n16,900,2,1\n", [(16, 2, 1)]),
        ("time_ms,alpha,vec\n1,0.125,4\n2,0.375,4\n", [(0.125, 4, 1), (0.375, 4, 2)]),
        ("time_ms,bx\n#N/A,16\n2,32\n", [(16, "failed"), (32, 2)]),
    ],
)
def test_what_only_looks_like_a_total_or_a_time_is_a_config(read, text, expected):
    assert read(text) == expected


@pytest.mark.parametrize(
    ("column", "good", "bad", "status"),
    [
        ("status", "Pass.", "FAIL", "failed"),
        ("status", "done", "timed out", "timeout"),
        ("Status", "0", "-54", "failed"),
        ("status", "0", "139", "failed"),
        ("status", "OK", "diverged", "failed"),
        ("status", "measured", "mismatch", "wrong"),
        ("status", "CL_SUCCESS", "CL_BUILD_PROGRAM_FAILURE", "compile_error"),
        ("result", "Passed", "ValidationFailed", "wrong"),
        ("status", "Verification passed", "not verified", "wrong"),
        ("status", "compiled", "error", "failed"),
        ("valid", "1", "0", "failed"),
        ("correct", "TRUE", "FALSE", "wrong"),
        ("exit_code", "0", "1", "failed"),
        ("error", "", "Segmentation fault", "crash"),
    ],
)
def test_a_failure_never_wins_and_has_only_the_cause_that_is_stated(
    read, column, good, bad, status
):
    text = f"bx,time_ms,{column}\n16,2,{good}\n32,0.5,{bad}\n64,,{good}\n"
    assert read(text) == [(16, 2), (32, status), (64, "failed")]


@pytest.mark.parametrize(("good", "bad"), ["01", "10"])
def test_of_0_and_1_the_one_with_times_is_the_success(read, good, bad):
    assert read(f"bx,time_ms,status\n16,2,{good}\n32,0,{bad}\n") == [(16, 2), (32, "failed")]
    assert f"status {good} was taken for a success" in read.notes


@pytest.mark.parametrize(
    "text",
    [
        "bx,Run1 (ms),Run2 (ms),Run3 (ms),Run4 (ms)\n16,1,9,2,3\n32,4,,4,5\n64,1,error,1,1\n",
        "bx,t1_us,t2_us,t3_us,t4_us\n16,1000,9000,2000,3000\n32,4000,0,4000,5000\n64,,,,\n",
        "bx,run,time_ms\n16,1,1\n32,1,4\n16,2,9\n16,3,2\n16,4,3\n32,2,4\n32,3,5\n64,1,1\n64,2,error\n",
    ],
)
def test_repeats_are_samples(read, text):
    assert read(text) == [(16, 2.5), (32, 4), (64, "failed")]
    first = json.loads(tuner.export("stencil", format="t4").text)["results"][0]
    assert first["times"]["runtimes"] == [1, 9, 2, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bx;time_us\n16;1.250\n32;980\n", "line 2: 1.250 may be a decimal or thousands"),
        ("bx;time_us\n16;0.5\n32;0,5\n64;1,250\n", "line 4: 1,250 may be a decimal or thousands"),
        ("bx,time_ms,status\n16,1,0\n32,2,1\n", "status '0' and with '1' have times"),
        ("bx,time\n16,980 us\n32,2\n", "some times are in us, and some state no unit"),
        ("bx,kernel1_ms,kernel2_ms\n16,1,2\n", "several columns hold times"),
        ("bx,A100 (ms),H100 (ms)\n16,1,2\n", "several columns hold times"),
        ("bx,time (cycles)\n16,1000\n", "Name that column time_ms"),
        ("bx,compile_time\n16,1000\n", "Name that column time_ms"),
        ("bx,time_ms\n16,3 GB\n", "line 2: '3 GB' is not a time"),
    ],
)
def test_what_is_ambiguous_is_refused(read, db, text, message):
    with pytest.raises(tuner.RequestError, match=re.escape(message)):
        read(text)
    assert not db.exists()


def test_a_title_names_the_device(tmp_path):
    path = saved(tmp_path, "a.csv", "Device: Radeon 780M\nDate,2026\n\nbx,time_ms\n16,1\n")
    assert tuner.import_(path, space="stencil")[0].devices == ["Radeon 780M"]


def test_a_table_of_ktt(tmp_path, db):
    text = (
        "Kernel name,Computation duration (us),Global size,Local size,WG,dram__bytes.sum,stalls\n"
        "saxpy,77.408,4096,32,32,2.09e+06,4\n"
        "saxpy,63.52,4096,64,64,2.09e+06,3\n\n"
        "Kernel name,Error message,Global size,Local size,WG\n"
        "saxpy,Results differ,4096,128,128\n"
    )
    tuner.import_(saved(tmp_path, "a.csv", text), device_name="RTX 2080")
    assert sql(db, "SELECT space, config, time_ms FROM best") == [
        ("saxpy", '{"wg": 64}', pytest.approx(0.06352))
    ]
    assert sql(db, "SELECT status FROM trials") == [("ok",), ("ok",), ("wrong",)]


def test_any_name_is_a_parameter_in_a_table_that_cltune_wrote(tmp_path, db):
    config = {"run": 1, "valid": False, "power": 2, "wait_time": 3, "op": "#total"}
    entry = {"configuration": config, "invalidity": "correct", "times": {"runtimes": [1.5]}}
    tuner.import_(saved(tmp_path, "a.json", json.dumps([entry])), space="#x", device_name="Total")
    tuner.export("#x", format="csv", out=tmp_path / "a.csv")
    tuner.import_(tmp_path / "a.csv", db=tmp_path / "other.db")
    assert sql(tmp_path / "other.db", "SELECT * FROM best") == sql(db, "SELECT * FROM best")


def test_failures_that_release_0_1_imported_are_not_added_again(read, db):
    read("bx,time_ms\n16,2\n32,\n")
    sql(db, "UPDATE trials SET status = 'launch_error' WHERE status = 'failed'")
    assert len(read("bx,time_ms\n16,2\n32,\n")) == 2
