"""The page, as a browser shows it."""

import itertools
import re
import shlex
import shutil
from dataclasses import replace

import pytest
from foreign import saved, table
from playwright.sync_api import sync_playwright
from support import DATA, cltune, doubling, store

import tuner
from tuner.frontends import catalog
from tuner.space.problem import Problem
from tuner.space.rule import Rule
from tuner.store.database import writing
from tuner.store.writer import SearchWriter, add_rule
from tuner.trial import Timing, Trial

HOSTILE = ["<script>alert(1)</script>", "</script><img src=x>", "=1+1 ${x}", "顯示卡"]
PHONE, DESKTOP = {"width": 360, "height": 740}, {"width": 1280, "height": 800}
UNFOLD = "all => all.forEach(fold => fold.open = true)"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.fail("These tests need Chromium on the PATH. scripts/setup dev installs it.")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=chromium, args=quiet)


@pytest.fixture
def visit(browser, tmp_path):
    """Writes a report and opens it. The page must log, fetch and ask nothing."""
    events, pages = [], []

    def opened(viewport=PHONE, anchor="", **options):
        path = tuner.report(tmp_path / "report.html", **options)
        pages.append(page := browser.new_page(viewport=viewport))
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda event: events.append(str(event)))
        page.on("request", lambda x: x.url.startswith(path.as_uri()) or events.append(x.url))
        page.goto(path.as_uri() + anchor)
        return page

    yield opened
    for page in pages:
        page.close()
    assert events == []


def unfold(within):
    """Opens all folds inside it, and waits for their plots and tables."""
    within.locator("details").evaluate_all(UNFOLD)
    within.locator("[data-draw]:has(script)").first.wait_for(state="detached")
    return within


def answer(page, question):
    return page.locator(f"#{question} > .answer").inner_text()


def cells(within):
    rows = "all => all.map(row => [...row.cells].map(cell => cell.textContent))"
    return within.locator("tr").evaluate_all(rows)


def fold(within, title):
    return within.locator(f"details:has(> summary > .title:text-is('{title}'))").first


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


@pytest.mark.soak
def test_a_search_at_a_size_that_no_other_device_has_comes_first(device, monkeypatch, visit):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    result = tuner.search("add", device=device, size="251x67", trials=6)
    page = visit()
    card = page.locator("#searches > .card").first
    assert card.locator("> summary").inner_text().startswith("yours add 251×67 float32 on")
    time, gain = re.search(r"Time +(\S+ ms).*?(?:(\S+)x the speed|\n)", str(result)).groups()
    assert f"found a call of {time}" in answer(page, "searches")
    assert (f"is {gain}× as fast" if gain else "nothing that beats") in answer(page, "searches")
    assert f"vec={result.best.config['vec']}" in card.locator(".settings").inner_text()
    assert all(words in card.inner_text() for words in ("baseline", "of the roofline"))
    assert card.get_by_role("img", name="Search progress").is_visible()
    assert "None of your searches can be compared" in page.inner_text("#devices")

    # On a phone, it is short, as wide as the screen, and its menu stays in view.
    assert page.evaluate("document.documentElement.scrollHeight") < 9 * PHONE["height"]
    page.get_by_role("link", name="Devices").click()
    assert (
        page.locator("nav").bounding_box()["y"]
        == 0
        < page.locator("#devices").bounding_box()["y"]
        < 99
    )
    unfold(card)
    assert "__kernel" in fold(card, "Source of the winner").inner_text()
    assert card.get_by_role("img", name="kernel, ms by vec").count() == 1
    unfold(page.locator("#memory"))
    unfold(page.locator("#devices > .card").first)
    assert fits(page)
    sizes = "all => all.map(text => parseFloat(getComputedStyle(text).fontSize))"
    assert min(page.locator("svg text, td, .aside").evaluate_all(sizes)) >= 12


def test_a_search_in_which_all_failed(device, visit):
    source = doubling()["source"].replace("2 * x[i]", "WRONG * x[i]")
    space = tuner.define(**doubling(source=source, params={"WG": [16], "WRONG": ["3", "4", "y["]}))
    with pytest.raises(tuner.CltuneError, match="No config worked"):
        tuner.search(space, device=device, objective="kernel")
    page = visit()
    assert "no config that works: 2 gave a wrong result and 1 did not compile" in answer(
        page, "searches"
    )
    failures = fold(page, "Failed configs").inner_text()
    assert all(words in failures for words in ("should be from", "error:", "WRONG=y["))
    assert "Nothing can be compared yet" in answer(page, "devices")
    assert len(cells(unfold(page.locator("#searches")))) == 1 + 3
    assert fits(page)


def test_twelve_devices(tmp_path, visit):
    names = ["GTX 1080", "RTX 2080", "RTX 3090", "RTX 4090", "V100", "A100", "H100", "W6600"]
    names += ["W7800", "MI100", "MI250X", "Arc A770"]
    for number, name in enumerate(names):
        rows = (
            f"{block},{tile},{1 + abs(block - number % 4) + tile / 100}\n"
            for block, tile in itertools.product(range(4), range(8))
        )
        text = "".join(["block,tile,time_ms\n", *rows])
        tuner.import_(saved(tmp_path, "a.csv", text), space="stencil", device_name=name)
    page = visit()
    assert "Over 12 devices, the winners differ in block." in answer(page, "devices")
    head, *rows = cells(page.locator("#devices table").first)
    assert sorted(row[0] for row in rows) == sorted(names)
    assert [" ".join(cell.split()) for cell in head[1:]] == [f"on {row[0]}" for row in rows]
    by_name = {row[0]: dict(zip((row[0] for row in rows), row[1:], strict=True)) for row in rows}
    assert (by_name["GTX 1080"]["V100"], by_name["GTX 1080"]["RTX 4090"]) == ("100%", "25%")
    assert page.evaluate("document.documentElement.scrollHeight") < 6 * PHONE["height"]
    unfold(page.locator("main"))
    assert fits(page)
    # A table of all configs is no search, so it has no progress.
    assert "Search progress" not in page.inner_text("main")


def test_trials_sort_and_filter(device, db, visit):
    timed = [
        ({"vec": vec, "items": items}, 9 / vec + items) for vec in (1, 2, 16) for items in (1, 2)
    ]
    store(db, "add", device, "64x64", *timed, ({"vec": 4}, None), objective="kernel")
    trials = fold(unfold(visit(DESKTOP).locator("#searches")), "Trials")

    def column(name):
        head, *rows = cells(trials)
        return [row[head.index(name)] for row in rows]

    assert column("time, ms") == ["1.562", "2.562", "5.5", "6.5", "10", "11", ""]
    trials.get_by_role("button", name="time, ms").click()
    assert column("time, ms") == ["11", "10", "6.5", "5.5", "2.562", "1.562", ""]
    trials.get_by_role("button", name="vec").click()
    assert column("vec") == ["1", "1", "2", "2", "4", "16", "16"]
    for text, expected in [("vec=1", "12"), ("vec > 1 time<6", "356"), ("wrong", "7"), ("x", "")]:
        trials.get_by_label("Filter").fill(text)
        assert "".join(column("trial")) == expected


def test_each_phase_bar_is_a_call_that_ran_and_the_rest_is_named(device, db, visit):
    def both(name):
        return {"memory_in": name, "memory_out": name}

    timed = [({}, (4, 3, 2)), ({"vec": 4}, (5, 1, 5)), ({"memory_in": "map"}, (1, 2, 3))]
    timed += [(both("pinned"), None), ({**both("use_host"), "chunks": 4}, (1, 3, 1))]
    store(db, "add", device, "2048x2048", *timed)
    page = visit(DESKTOP)
    phases = fold(unfold(page.locator("#searches")), "Time by phase for each memory strategy")
    assert [" ".join(text.split()) for text in phases.locator(".bar").all_text_contents()] == [
        "use_host 4 chunks 5.00 ms",
        "map → copy 6.00 ms",
        "copy 9.00 ms",
    ]
    assert "no time for a whole call: pinned." in phases.inner_text()
    assert re.search("Not tried: alloc_host.*map for outputs", phases.inner_text())
    assert "map for inputs and copy for outputs" in answer(page, "memory")
    assert "not known which are zero-copy" in answer(page, "memory")


def test_memory_is_answered_from_the_probe_with_sorted_bars(monkeypatch, visit):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    page = visit(space="add", device=["epyc@3.1", "h100"])
    (probe,) = tuner.compare(probe=True, device="epyc@3.1").probes
    memory = {name: own for name, own in probe.figures["memory"].items() if own}
    free = {name for name, own in memory.items() if own["zero_copy"]["verdict"] == "yes"}
    assert "On EPYC, the fastest is use_host for both" in answer(page, "memory")
    assert {*re.findall(r"\w+", answer(page, "memory").split("Zero-copy:")[1])} == {*free, "and"}
    card = page.locator("#memory > .card").first
    labels = card.locator(".bars").first.locator(".label").all_text_contents()
    bars = {name + " zero-copy" * (name in free): own for name, own in memory.items()}
    bars |= {f"{name}, aligned": own["direct"] for name, own in memory.items() if "direct" in own}
    size = str(probe.figures["bytes"])
    assert labels == sorted(bars, key=lambda label: bars[label]["upload"]["ms"][size])
    assert {*card.locator("dt").all_text_contents()} > {*memory}


def test_a_range_is_one_search_that_shows_which_config_serves_where(device, db, visit):
    space = catalog.resolve("add")
    with writing(db) as opened:
        for side in (16, 64, 256, 1024):
            problem = Problem(space, space.size((side, side)), device, "kernel")
            configs = [{**problem.baseline, "vec": vec} for vec in (1, 8)]
            writer = SearchWriter(opened, problem, fresh=False, timeout=30)
            for config, ms in zip(configs, (side / 100, 1), strict=True):
                writer.add(Trial.timed(config, "ok", [Timing(0, ms, 0)]))
        leaves = {"then": {"configs": [0]}, "else": {"configs": [1]}}
        tree = {"product": ["height", "width"], "at_most": 1000, **leaves}
        add_rule(opened, problem, Rule("height=16..1024,width=16..1024", configs, tree, 0.9))
    page = visit()
    assert "a rule with 2 configs, which reaches 90%" in answer(page, "searches")
    assert page.locator("#searches .card").count() == 1
    assert page.get_by_role("img", name="Speed over size").locator("title").count() == 4 + 1
    assert cells(page.locator("#searches table").first)[1:] == [
        ["height×width ≤ 1,000", "config 1"],
        ["height×width > 1,000", "config 2"],
    ]
    assert cells(fold(unfold(page.locator("#searches")), "Sizes"))[2] == (
        ["64", "64", "config 2", "1", "0.64", "64"]
    )
    assert fits(page)


@pytest.mark.soak
def test_a_hundred_searches_stay_folded_and_their_anchors_stay_the_same(device, db, visit):
    store(db, "add", device, "1x1", ({}, 2), ({"vec": 2}, 1))
    first = visit().locator("#searches .card").get_attribute("id")
    for height in range(2, 101):
        store(db, "add", device, (height, 1), ({}, 2), ({"vec": 2}, 1))
    page = visit()
    assert "add 100×1" in answer(page, "searches")
    assert (page.locator("#searches .card").count(), page.locator("#searches svg").count()) == (
        100,
        1,
    )
    assert page.evaluate("document.documentElement.scrollHeight") < 6 * PHONE["height"]
    page.goto(f"{page.url}#{first}")
    page.locator(f"#{first} svg").wait_for()
    assert 0 < page.locator(f"#{first}").bounding_box()["y"] < 99
    assert "add 1×1" in page.locator(f"#{first} > summary").inner_text()


def test_the_theme_follows_the_system_and_the_button(device, db, visit):
    store(db, "add", device, "1x1", ({}, 1))
    page = visit()

    def is_dark():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(re.search(r"\d+", colour)[0]) < 128

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_role("button", name="theme").click()
    assert not is_dark()


def test_names_stay_text(tmp_path, visit):
    text = table().replace("tile", "<b>tile</b>").replace(",2,", ",</script><i>,")
    for name in HOSTILE:
        tuner.import_(saved(tmp_path, "a.csv", text), space="<i>x", device_name=name)
    page = visit()
    shown = unfold(page.locator("main")).inner_text()
    assert (page.locator("img, b, i").count(), page.locator("script").count()) == (0, 1)
    assert all(name in shown for name in [*HOSTILE, "<i>x", "<b>tile</b>", "</script><i>"])


@pytest.mark.soak
def test_every_command_on_the_page_and_in_a_comparison_runs(device, tmp_path, monkeypatch, visit):
    monkeypatch.chdir(tmp_path)
    shutil.copy(DATA / "many.py", "my space.py")
    space, db = catalog.resolve("my space.py"), tmp_path / "my results.db"
    name, (_, first, second, *_) = next(iter(space.params.items()))
    store(db, space, device, 1000, ({name: first}, (1, 1, 1)))
    commands = {*visit(space="my space.py", db=db).locator(".command").all_text_contents()}
    store(db, space, replace(device, id="other", name="Other"), 1000, ({name: second}, 1))
    commands |= {*visit(space="my space.py", db=db).locator(".command").all_text_contents()}
    assert {each.command for each in tuner.compare("my space.py", db=db).suggestions} & commands
    assert {each.split()[1] for each in commands} == {"search", "probe", "compare"}
    # A real probe takes many seconds, and has its own tests.
    probed = set()
    monkeypatch.setattr(tuner, "probe", lambda device, db, **rest: probed.add((device, db)))
    for _, name, *words in sorted(map(shlex.split, commands)):
        cltune(name, *words, *(["--trials", 1] if name == "search" else []))
    assert (device.id, str(db)) in probed
    assert tuner.compare(space, db=db, device=[device, "other"]).portability[1][0].share
