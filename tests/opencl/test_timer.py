"""Event timers that lie. Apple silicon's is simulated, and tests/portable meets Rusticl's."""

import pytest
from support import DATA, cltune, cltune_json, pretending, soak_except, sql

APPLE = pretending(tick_ns=125 / 3)
CHAIN = ["search", "--device", "cpu", "--space", DATA / "chain.py", "--trials", 2]
# 50,000 steps of at least three cycles, at 7 GHz.
LEAST_MS = 0.02


@pytest.mark.parametrize(("tick_ns", "is_wrong"), [(1, False), (125 / 3, True), (0.2, True)])
@pytest.mark.soak
def test_the_listing_names_a_wrong_timer(tick_ns, is_wrong):
    listed = cltune_json("devices", env=pretending(tick_ns=tick_ns))
    assert {bool(d["timer_fault"]) for d in listed if d["kind"] == "cpu"} == {is_wrong}


@pytest.mark.parametrize("objective", soak_except(["kernel", "call", "stream"], "call"))
def test_a_kernel_far_below_a_millisecond_is_timed_by_the_wall_clock(objective):
    report = cltune_json(*CHAIN, "--objective", objective, "--memory", "copy", env=APPLE)
    assert report["best"]["config"]["TIMES"] == 1
    assert report["best"]["time_ms"] >= report["best"]["kernel_ms"] > LEAST_MS
    assert "timed by the wall clock" in " ".join(report["notes"])


@pytest.mark.soak
def test_times_that_release_0_1_took_from_such_a_timer_give_way(db):
    cltune(*CHAIN, "--objective", "kernel")
    for table in ("trials", "finalists"):
        sql(db, f"UPDATE {table} SET time_ms = 1e-6, kernel_ms = 1e-6, samples = '[[0, 1e-6, 0]]'")
    sql(db, "UPDATE finalists SET won = config ->> 'TIMES' = 8")
    printed = cltune(*CHAIN, "--objective", "kernel", env=APPLE).stdout
    assert "Not resumed: 2 stored trials" in printed
    ((times, ms),) = sql(db, "SELECT config ->> 'TIMES', time_ms FROM best")
    assert (times, ms > LEAST_MS) == (1, True)
    assert cltune_json(*CHAIN, "--objective", "kernel", env=APPLE)["resumed"] == 2


@pytest.mark.soak
def test_a_range_search_does_not_resume_such_times_either():
    request = ["search", "--space", DATA / "by_size.py", "--size", "1..90", "--trials", 3]
    cltune(*request, "--objective", "kernel")
    report = cltune_json(*request, "--objective", "kernel", env=APPLE)
    assert report["resumed"] == 0
    assert "stored trials timed by events" in " ".join(report["notes"])
