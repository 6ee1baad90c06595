"""A search over a range of sizes, the rule that it ends with, and the file of sizes."""

import json
import math
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from support import DATA, cltune, cltune_json, sql

import tuner
from tuner.errors import VariantError
from tuner.frontends import catalog
from tuner.measure.client import WorkerThread
from tuner.space import size_range
from tuner.space.size import Size
from tuner.space.size_range import as_text, parse_range
from tuner.trial import Timing, Trial
from tuner.tuning import rule_fit

SPACE = DATA / "by_size.py"


def by_size(values):
    if values["MODE"] == "FRAGILE":
        return 0.5
    return 1 if values["MODE"] == ("LARGE" if values["n"] > 200 else "SMALL") else 4


def by_remainder(values):
    return 1 if values["REMAINDER"] == values["n"] % 5 else 10


def test_a_range_search_makes_a_rule_that_lookups_use_and_files_carry(
    device, db, tmp_path, script_times
):
    script_times(by_size)
    result = tuner.search(
        SPACE, device=device, size={"n": (1, 4000)}, trials=24, objective="kernel"
    )
    rule = result.rule
    assert rule.sizes == "n=1..4000"
    assert result.size.dims["n"] == max(int(x.removeprefix("n=")) for x in result.held_out)
    # FRAGILE is the fastest at small sizes, and wrong at large ones.
    assert {config["MODE"] for config in rule.configs} == {"SMALL", "LARGE"}
    # A rule that was fitted without a size still picks its best config, away from the boundary.
    assert (rule.share, [*result.held_out.values()]) == (1, [1, 1, 1])
    assert "At a size that was not measured, expect" in str(result) and "if n <=" in str(result)
    assert sum(trial.compile_s is not None for trial in result.trials) == 3

    twice = tuner.load(SPACE, device=device)
    for n, mode in ((13, "SMALL"), (3333, "LARGE"), (9001, "LARGE")):
        x = np.arange(n, dtype="f4")
        assert np.array_equal(twice(x), 2 * x)
        assert (twice.found.match, twice.found.config["MODE"]) == ("rule", mode)
    assert twice.found.rule == "n=1..4000"
    with pytest.raises(tuner.NotTunedError, match="the match would be rule"):
        tuner.best(SPACE, device=device, size=3333, exact=True)
    assert "Tuned for n=1..4000" in tuner.export(SPACE, device=device, size=3333).text

    tuner.export(format="results", device=device, out=tmp_path / "lab.jsonl")
    for source in (tmp_path / "lab.jsonl", db):
        copy = tmp_path / f"from-{source.suffix[1:]}.db"
        assert [tuner.import_(source, db=copy)[0].new_rules for _ in range(2)] == [1, 0]
        assert sql(copy, "SELECT tree FROM rules") == [(json.dumps(rule.tree),)]

    again = tuner.search(SPACE, device=device, size="1..4000", trials=24, objective="kernel")
    assert again.resumed == len(result.trials) and len(again.trials) < len(result.trials) / 4
    assert sql(db, "SELECT count(*) FROM rules") == [(1,)]


def test_a_rule_picks_no_config_for_a_measured_size_without_timing_it_there(
    device, db, script_times
):
    script_times(by_remainder)
    space = catalog.resolve(DATA / "by_remainder.py")
    result = tuner.search(space, device=device, size="1..4000", trials=30, objective="kernel")
    timed = defaultdict(list)
    for size, config in sql(
        db, "SELECT size, config FROM trials JOIN searches s ON s.id=search_id"
    ):
        timed[size].append(json.loads(config))
    assert len(timed) > 30
    assert [x for x in timed if result.rule.choices(space.size(x))[0] not in timed[x]] == []

    # No tree can follow this space's default, so the rule keeps it.
    assert "default, or config" in str(result)
    found = [tuner.best(space, device=device, size=n) for n in range(3000, 3010)]
    assert [(x.match, x.config["REMAINDER"]) for x in found] == [("rule", n % 5) for n in range(10)]


@pytest.fixture
def lucky_trials(script_times, monkeypatch):
    """Has A=1 seem twice as fast in its trials. Timed in turn, all configs are alike."""
    measure = WorkerThread.measure
    script_times(lambda values: 2)

    def with_luck(worker, config, plan):
        measure(worker, config, plan)
        return Trial.timed(config, "ok", [Timing(0, 1 if config["A"] == 1 else 2, 0)])

    monkeypatch.setattr(WorkerThread, "measure", with_luck)


def search_two_configs(device):
    space = tuner.Space(
        "two",
        source="""
        __kernel void twice(__global float *y, __global const float *x) {
            y[get_global_id(0)] = 2 * x[get_global_id(0)] + 0 * A;
        }""",
        dims={"n": 100},
        params={"A": [0, 1]},
        buffers=[tuner.Buffer("y", "out", ["n"]), tuner.Buffer("x", "in", ["n"])],
        launches=[tuner.Launch("twice", args=["y", "x"], global_size="n")],
        reference=lambda x: 2 * x,
        any_size=True,
    )
    sizes = {"n": (10, 900)}
    return space, tuner.search(space, device=device, size=sizes, trials=6, objective="kernel")


def test_the_gain_of_a_rule_is_timed_in_turn(device, lucky_trials):
    _, result = search_two_configs(device)
    assert result.best.config == {"A": 1}
    assert "2.00 ms, within noise of the untuned kernel (2.00 ms)" in str(result)


def test_a_config_that_fails_when_it_is_timed_in_turn_leaves_the_rule(
    device, lucky_trials, monkeypatch
):
    def verify(worker, plan, direct):
        if "#define A 1" in plan.source:
            raise VariantError("wrong", "It differs.")

    monkeypatch.setattr(WorkerThread, "verify", verify)
    space, result = search_two_configs(device)
    assert result.rule.configs == [{"A": 0}]
    assert tuner.best(space, device=device, size=result.size.dims).config == {"A": 0}


def test_a_rule_does_not_keep_a_default_that_was_ruled_out(device, script_times):
    script_times(by_remainder)
    space, asked = DATA / "by_remainder.py", {"REMAINDER": [0, 1, 2]}
    tuner.search(space, device=device, size="1..4000", trials=12, objective="kernel", set=asked)
    found = (tuner.best(space, device=device, size=n) for n in range(1, 4000, 37))
    assert {each.config["REMAINDER"] for each in found} <= {0, 1, 2}


@pytest.mark.soak
def test_an_application_records_its_sizes_and_the_command_tunes_them(device, tmp_path):
    path = tmp_path / "sizes.csv"
    for _ in range(2):
        twice = tuner.load(SPACE, device=device, record=path)
        for n in (7, 3000, 7, 2900, *[7] * 120):
            twice(np.ones(n, "f4"))
        del twice
    assert path.read_text() == "n,dtype,count\n7,float32,244\n3000,float32,2\n2900,float32,2\n"
    request = ["--device", device.index, "--space", SPACE]
    report = cltune_json("search", *request, "--size", f"@{path}", "--trials", 9)
    assert report["rule"]["sizes"] == "n=7..3000"
    assert cltune_json("best", *request, "--size", 8)["config"]["MODE"] == "SMALL"
    assert "the range n=7..3000" in cltune("best", *request, "--size", 2950).stdout


def test_recording_leaves_another_file_alone(device, tmp_path):
    (tmp_path / "notes.csv").write_text("name,age\nx,3\n")
    with pytest.raises(tuner.RequestError, match=r"notes\.csv, line 1: .*'name' is none"):
        tuner.load(SPACE, device=device, record=tmp_path / "notes.csv")
    assert (tmp_path / "notes.csv").read_text() == "name,age\nx,3\n"
    with pytest.raises(tuner.RequestError, match="Cannot write"):
        tuner.load(SPACE, device=device, record=tmp_path / "absent" / "sizes.csv")


@pytest.mark.parametrize(
    "text",
    [
        "m,n,k,count\n8,16,32,2\n1,2,3,1\n",
        "m,n,k,count\n8.0,16,32,2.0\n1.0,2,3,1.0\n",
        "\ufeffM;N;K;Count\r\n8;16;32;2\r\n1;2;3;1\r\n;;;\r\n",
        '\n"k"\t"m"\t"n"\n32\t8\t16\n3\t1\t2\n32\t8\t16',
        "m, n, k, batch, count,\n8, 16, 32, , 2,\n1, 2, 3, 1,,\n",
    ],
)
def test_a_file_of_sizes_as_programs_save_it(tmp_path, text):
    (tmp_path / "sizes.csv").write_bytes(text.encode())
    counts = size_range.read_sizes(tmp_path / "sizes.csv", catalog.resolve("gemm"))
    assert {size.text: n for size, n in counts.items()} == {"m=8,n=16,k=32": 2, "m=1,n=2,k=3": 1}


@pytest.mark.parametrize(
    ("size", "text", "message"),
    [
        ("m=9..3", "", r"ends before it starts\. Write 3\.\.9"),
        ("m=0..3", "", "m=0 is out of range"),
        ("m=1..", "", "Cannot read the range"),
        ("mm=1..3", "", "Unknown dimension 'mm'"),
        ({"m": range(1, 9, 2)}, "", "Give its ends"),
        ("a_transposed=2..3", "", "takes no size"),
        ("@absent.csv", "", "Cannot read absent.csv"),
        ("@s.csv", "8,8,8\n", "first line must name the columns"),
        ("@s.csv", "m,n,k\n", "has no size"),
        ("@s.csv", "m,n,k\n8,8\n", "line 2: The row has no k"),
        ("@s.csv", "m,n,k\n,8,8\n", "line 2: The row has no m"),
        ("@s.csv", "m,n,k\n8,8,1,024\n", "line 2: A value has no column"),
        ("@s.csv", "m,n,k\n8,8,1.024\n", "line 2: k is '1.024'"),
        ("@s.csv", "m,dtype\n8,float32\n8,float16\n", "Choose one with --dtype"),
    ],
)
def test_a_bad_range_is_explained(device, db, tmp_path, monkeypatch, size, text, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.csv").write_text(text)
    with pytest.raises(tuner.RequestError, match=message):
        tuner.search("gemm", device=device, size=size)
    assert not db.exists()


def test_a_range_needs_any_size(device):
    with pytest.raises(tuner.RequestError, match="any_size=True"):
        tuner.search(DATA / "many.py", device=device, size="1..9")


def test_the_sizes_of_a_range_cover_it_within_the_spaces_limits(device):
    space = catalog.resolve("convolution")
    asked = parse_range(space, {"height": range(1, 20_001), "filter": [3, 9]}, None)
    assert as_text(asked.bounds) == "height=1..20000,width=2048,filter=3..9"
    sizes = asked.sample(space, device)
    assert sizes == asked.sample(space, device)
    assert {size.dims["filter"] for size in sizes} == {*range(3, 10)}
    decades = Counter(int(math.log10(size.dims["height"])) for size in sizes)
    assert min(decades[decade] for decade in range(4)) >= 5


def table_of(best_of, count=120):
    """Each size has one config at full speed, and the others at half of it."""
    rng = np.random.default_rng(0)
    sizes = [
        Size(dict(zip("mn", map(int, 4096**x), strict=True)), "f") for x in rng.random((count, 2))
    ]
    sizes = list(dict.fromkeys(sizes))
    winners = [best_of(**size.dims) for size in sizes]
    columns = sorted(set(winners))
    shares = np.where(np.equal.outer(winners, columns), 1, 0.5)
    origins = [{s for s, won in zip(sizes, winners, strict=True) if won == c} for c in columns]
    return rule_fit.SpeedTable(
        sizes, [{"P": c} for c in columns], shares, np.ones(len(sizes)), origins
    )


def test_the_tree_finds_boundaries_in_dimensions_and_their_products():
    table = table_of(lambda m, n: 0 if n <= 4 else 1 if m * n < 30_000 else 2)
    rule = rule_fit.fit(table, "m=1..4096,n=1..4096", None)
    rule.check()
    assert len(list(rule.lines())) <= 4
    asked = [Size({"m": m, "n": n}, "f") for m, n in ((4000, 2), (3, 3000), (900, 900))]
    assert [rule.choices(size)[0]["P"] for size in asked] == [0, 1, 2]
    assert np.mean([*rule_fit.held_out_shares(table, table.sizes).values()]) > 0.95


@pytest.mark.parametrize("is_range", [False, True])
def test_the_tree_keeps_the_default_only_where_that_is_faster(is_range):
    table = table_of(lambda m, n: 0)
    is_tall = np.array([size.dims["m"] > 200 for size in table.sizes])
    table = replace(
        table,
        shares=np.where(is_tall, 0.8, 1)[:, None],
        default_shares=np.where(is_tall, 1, 0.6),
        between=table_of(lambda m, n: 0, count=300).sizes[len(table.sizes) :] if is_range else [],
    )
    rule = rule_fit.fit(table, "m=1..4096,n=1..4096", None)
    rule.check()
    short, tall = (rule.choices(Size({"m": m, "n": 50}, "f"), {"P": 9}) for m in (40, 2000))
    assert (short, tall) == ([{"P": 0}], [{"P": 9}, {"P": 0}])
    assert np.mean([*rule_fit.held_out_shares(table, table.sizes).values()]) > 0.98


def test_the_default_stays_where_no_size_was_measured():
    table = table_of(lambda m, n: 0, count=300)
    wide = [size for size in table.sizes if size.dims["m"] >= 200][:20]
    table = replace(
        table,
        sizes=wide,
        shares=np.ones((20, 1)),
        weights=np.ones(20),
        default_shares=np.full(20, 0.85),
        between=[size for size in table.sizes if size not in wide],
    )
    rule = rule_fit.fit(table, "m=1..4096,n=1..4096", None)
    measured, unseen = (rule.leaf(Size({"m": m, "n": 50}, "f")) for m in (1000, 3))
    assert (measured.get("default", False), unseen.get("default")) == (False, True)


def test_a_held_out_size_gains_nothing_from_its_own_winner():
    table = table_of(lambda m, n: m * 5000 + n, count=20)
    assert set(rule_fit.held_out_shares(table, table.sizes).values()) == {0.5}


@pytest.mark.soak
def test_several_ranges_of_built_in_spaces_in_one_command(device):
    sizes = ["--size", "height=1..300,width=3..90", "--size", "height=9..99,width=50,axis=0..1"]
    done = cltune(
        *("search", "--device", device.index, "--space", "reduction", "--space", "transpose"),
        *(*sizes, "--trials", 3, "--objective", "kernel"),
    )
    assert done.stdout.count("Config 1") == 3
    assert "Skipped\n  - transpose: " in done.stdout
