"""The page, as a browser shows it."""

import itertools
import random
import re
import shlex
import shutil
from dataclasses import replace

import pytest
from foreign import saved, table
from playwright.sync_api import sync_playwright
from support import DATA, cltune, doubling, sql, store

import tuner
from tuner.frontends import catalog
from tuner.space.problem import Problem
from tuner.space.rule import Rule
from tuner.store.database import writing
from tuner.store.writer import SearchWriter, add_probe, add_rule
from tuner.trial import Timing, Trial, with_interval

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
    return within.locator("tr:not(.note)").evaluate_all(rows)


def fold(within, title):
    return within.locator(f"details:has(> summary > .title:text-is('{title}'))").first


def first_card(page, question="searches"):
    return page.locator(f"#{question} .card:has(> summary > .badge)").first


def write(db, device, space, trials, run_off=()):
    """Stores trials, whose configs hold only the changes to the baseline."""
    space = catalog.resolve(space)
    problem = Problem(space, space.size(), device, "kernel")
    trials, run_off = (
        [replace(trial, config=problem.baseline | trial.config) for trial in own]
        for own in (trials, run_off)
    )
    with writing(db) as opened:
        writer = SearchWriter(opened, problem, fresh=False, timeout=30)
        for trial in trials:
            writer.add(trial)
        if run_off:
            writer.add_run_off(run_off, run_off[0].config)


def timed(config, *times):
    return Trial.timed(config, "ok", [Timing(0, ms, 0) for ms in times])


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


@pytest.mark.soak
def test_a_search_at_a_size_that_no_other_device_has_comes_first(device, monkeypatch, visit):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    result = tuner.search("add", device=device, size="251x67", trials=6)
    page = visit()
    card = page.locator("#searches > .card").first
    assert card.locator("> summary").inner_text().startswith("yours add 251×67 float32 on")
    time, gain = re.search(r"Speed +(\S+ ms)(, \S+ faster)?", str(result)).groups()
    assert (f"{time} a call{gain}" if gain else time) in answer(page, "searches")
    assert ("faster" in answer(page, "searches")) == bool(gain)
    assert f"vec={result.best.config['vec']}" in card.locator(".settings").inner_text()
    assert all(words in card.inner_text() for words in ("untuned", "of the roofline"))
    assert card.get_by_role("img", name="Search progress").is_visible()
    assert re.search(r"^In add .*your .* ran .*at height=251", answer(page, "devices"))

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
    assert "Across 12 devices, the winners differ in block." in answer(page, "devices")
    head, *rows = cells(page.locator("#devices table").first)
    assert sorted(row[0] for row in rows) == sorted(names)
    assert [" ".join(cell.split()) for cell in head[1:]] == [f"on {row[0]}" for row in rows]
    by_name = {row[0]: dict(zip((row[0] for row in rows), row[1:], strict=True)) for row in rows}
    assert (by_name["GTX 1080"]["V100"], by_name["GTX 1080"]["RTX 4090"]) == ("100%", "25%")
    assert page.evaluate("document.documentElement.scrollHeight") < 6 * PHONE["height"]
    unfold(page.locator("main"))
    assert fits(page)
    # Each table names the devices that are beyond the edge of a phone.
    page.locator("#devices .cue").nth(3).wait_for()
    hidden = """all => all.map(box => [
        box.previousSibling.innerText,
        [...box.querySelector("tr").cells]
            .filter(cell => cell.getBoundingClientRect().right > innerWidth)
            .map(cell => cell.textContent),
    ])"""
    tables = page.locator("#devices .scroll").evaluate_all(hidden)
    assert len(tables[0][1]) > 5
    for cue, heads in tables:
        assert all(" ".join(head.split()).removeprefix("on ") in cue for head in heads)
    page.set_viewport_size(DESKTOP)
    page.locator("#devices .cue").first.wait_for(state="hidden")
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
    filters = {"vec=1": "12", "vec > 1 time<6": "356", "wrong": "7", "x": "", "failed": "7"}
    filters |= {"status=failed": "7", "status!=failed vec<4": "1234", "ok vec>1": "3456"}
    for text, expected in filters.items():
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


def test_memory_is_answered_from_the_probe_with_sorted_bars(monkeypatch, visit):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    page = visit(space="add", device=["epyc@3.1", "h100"])
    (probe,) = tuner.compare(probe=True, device="haswell@3.1").probes
    memory = {name: own for name, own in probe.figures["memory"].items() if own}
    free = {name for name, own in memory.items() if own["zero_copy"]["verdict"] == "yes"}
    assert "On EPYC (haswell), the fastest is use_host for both" in answer(page, "memory")
    assert {*re.findall(r"\w+", answer(page, "memory").split("Zero-copy:")[1])} == {*free, "and"}
    card = page.locator("#memory > .card").first
    labels = card.locator(".bars").first.locator(".label").all_text_contents()
    bars = {name + " zero-copy" * (name in free): own for name, own in memory.items()}
    bars |= {f"{name}, aligned": own["direct"] for name, own in memory.items() if "direct" in own}
    size = str(probe.figures["bytes"])
    assert labels == sorted(bars, key=lambda label: bars[label]["upload"]["ms"][size])
    assert {*page.locator("#memory dt").all_text_contents()} > {f"{name}:" for name in memory}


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
    assert re.search("a rule that picks from 2 configs.* reaches 90%", answer(page, "searches"))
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


def test_the_theme_follows_the_system_and_the_button_and_survives_a_reload(device, db, visit):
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
    page.reload()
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
    commands |= {each.command for each in tuner.compare("my space.py", db=db).suggestions}
    assert {each.split()[1] for each in commands} == {"search", "probe", "compare"}
    # A real probe takes many seconds, and has its own tests.
    probed = set()
    monkeypatch.setattr(tuner, "probe", lambda device, db, **rest: probed.add((device, db)))
    for _, name, *words in sorted(map(shlex.split, commands)):
        cltune(name, *words, *(["--trials", 1] if name == "search" else []))
    assert (device.id, str(db)) in probed
    assert tuner.compare(space, db=db, device=[device, "other"]).portability[1][0].share


def test_a_search_says_what_matters_most_or_what_its_few_trials_show(device, db, visit):
    grid = itertools.product((1, 2, 4, 8), (1, 2, 4), (64, 128))
    many = [({"vec": v, "items": i, "group": g}, 8 / v + i / 50) for v, i, g in grid]
    searches = {
        "vec matters most: it explains": many,
        "in only one parameter, the largest gain came from changing vec from 1 to 4: "
        "from 9.00 ms to 3.00 ms": [({}, 9), ({"vec": 4}, 3), ({"vec": 4, "items": 2}, 2)],
        "The fastest and the slowest differ in items and vec": [
            ({}, 9),
            ({"vec": 4, "items": 2}, 2),
        ],
        "from 2.00 ms to 2.10 ms. That is within noise": [({}, 2), ({"vec": 4}, 2.1)],
        "It takes two trials that work": [({}, 2), ({"vec": 4}, None)],
    }
    for height, trials in enumerate(searches.values(), 1):
        store(db, "add", device, (height, 64), *trials, objective="kernel")
    said = visit().locator("#searches > .card > p.plain").all_text_contents()
    assert [words in text for words, text in zip(searches, said[::-1], strict=True)] == [True] * 5


def test_each_failure_keeps_its_message_and_a_group_says_what_its_configs_share(device, db, visit):
    few, every = (f"{count} of 100,003 values are wrong." for count in ("5", "100,003"))
    trials = [timed({}, 2), timed({"items": 2, "vec": 2}, 3), timed({"group": 128}, 1)]
    trials += [Trial({"vec": 4, "items": items}, "wrong", few) for items in (1, 2)]
    trials += [Trial({"vec": 8, "items": 2, "group": x}, "wrong", every) for x in (32, 128, 256)]
    trials += [Trial({"items": 4, "vec": x}, "compile_error", f"line {x}: <b>") for x in (1, 2)]
    late = Trial({"group": 128}, "crash", "It crashed in the run-off.")
    write(db, device, "add", trials, run_off=[timed({}, 2), late])
    page = visit()
    card = unfold(first_card(page))
    said = fold(card, "Failed configs").locator("> .lead, > .plain, > pre").all_text_contents()
    assert said == [
        "5 configs gave a wrong result. All have vec=4 or 8, which no config that worked has.",
        "3 of them with this message. All have vec=8, which no config that worked has. "
        "They also share items=2.",
        every,
        said[3],
        few,
        said[5],
        "line 1: <b>",
        said[7],
        late.message,
    ]
    assert said[3].startswith("2 of them with this message. All have vec=4, which no config")
    assert said[5].startswith("2 configs did not compile. All have items=4, which no config")
    assert said[7].endswith("No config that worked has group=128.")
    card.get_by_label("Filter").fill("failed")
    notes = card.locator(".note").all_text_contents()
    messages = [late.message, *(trial.message for trial in trials[3:])]
    assert len(cells(fold(card, "Trials"))) == 1 + len(messages)
    assert all(note.endswith(message) for note, message in zip(notes, messages, strict=True))
    assert card.locator(".note div").first.bounding_box()["width"] < PHONE["width"]


def test_a_memory_strategy_is_named_only_from_enough_trials(device, db, visit):
    def calls(name, *times):
        both = {"memory_in": name, "memory_out": name}
        return [({**both, "vec": 2**at}, (ms, 1, ms)) for at, ms in enumerate(times)]

    copy = calls("copy", 4, 4.2, 4.4, 4.6)
    searches = {
        "too few, or too close, to tell": calls("copy", 4) + calls("map", 2),
        "too close, to tell which": copy + calls("map", 2, 3, 3.5, 5),
        "cannot tell map and pinned apart": copy + calls("map", 2, 2, 2, 2) + calls("pinned", 3),
        "the fastest is map for both": copy + calls("map", 2, 2, 2, 3) + calls("pinned", 30),
    }
    for number, trials in enumerate(searches.values()):
        store(db, "add", replace(device, id=f"d{number}", name=f"d{number}"), "64x64", *trials)
    page = visit()
    said = page.locator("#memory .answer").all_text_contents()[::-1]
    assert [words in text for words, text in zip(searches, said, strict=True)] == [True] * 4
    assert "not known which are zero-copy" in said[0]
    counts = first_card(page, "memory").locator(".bars").first.locator(".value").all_text_contents()
    assert counts == ["2.00 ms, 4 trials", "4.30 ms, 4 trials", "30.0 ms, 1 trial"]


def test_a_gain_within_noise_and_a_share_over_the_roofline_say_so(device, db, visit):
    def run_off(*times):
        entrants = [timed({"vec": 4}, *times), timed({}, 1, 1.2, 1, 1.2, 1, 1.2, 1.1)]
        return [*map(with_interval, entrants)]

    searches = {
        "within noise": run_off(1.2, 0.9, 1.2, 0.9, 1.2, 0.9, 1),
        "1.10x faster": run_off(0.9, 1.1, 0.9, 1.1, 0.9, 1.1, 1),
    }
    devices = [replace(device, id=f"d{n}", name=f"d{n}", cache=2**40) for n in range(3)]
    for each, entrants in zip(devices, searches.values(), strict=False):
        write(db, each, "transpose", entrants[::-1], entrants)
    # Without a run-off, two single trials show no small gain.
    write(db, devices[2], "transpose", [timed({}, 1.1), timed({"vec": 4}, 1)])
    with writing(db) as opened:
        figures = {"access": {"coalesced": {"read": 1}}, "quick": True, "bytes": 2**20}
        add_probe(opened, devices[2], figures)
    page = visit()
    gists = page.locator("#searches > .card > summary > .gist").all_text_contents()
    assert gists[::-1] == [f"1.00 ms for the kernel, {x}" for x in (*searches, "within noise")]
    assert "within noise of the untuned kernel's 1.10 ms" in answer(page, "searches")
    figure = first_card(page).locator(".figures p", has_text="roofline").inner_text()
    assert int(figure.partition("%")[0]) > 100
    assert "MB of data fit in the device's cache" in figure


def test_headlines_are_about_your_device_and_terms_are_explained(device, db, monkeypatch, visit):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    mine = replace(device, id="mine", name="Mine")
    store(db, tuner.define(**doubling()), mine, None, ({}, (1, 2, 1)), ({"WG": 64}, (1, 1, 1)))
    page = visit(space=["transpose", "twice"])
    for question in ("searches", "memory", "devices"):
        assert "Mine" in answer(page, question)
        assert not re.search("EPYC|Xeon|H100|transpose", answer(page, question))
    anchors = page.locator("[id]").evaluate_all("all => all.map(each => each.id)")
    assert len(anchors) == len({*anchors})
    # Two generations of one CPU have a rule each, under one device id.
    titles = page.locator("[id^=range-] > summary > .title").all_text_contents()
    assert sum("EPYC" in title for title in {*titles}) == 2

    # A term is explained once, in the block that follows its first use.
    explained = page.locator("dt:visible").all_text_contents()
    assert len(explained) == len({*explained})
    text = page.inner_text("main")
    for term in ("call", "config", "trial", "winner", "run-off", "probe", "memory_in", "zero-copy"):
        assert f"{term}:" in explained
        assert text.index(f"{term}: ") - text.index(term) < 500

    store(db, "transpose", mine, "8x8", ({}, (1, 1, 1)))
    page = visit(space="transpose")
    assert re.search("^In transpose .* your Mine ran at height=8", answer(page, "devices"))
    assert "Mine (yours)" in " ".join(" ".join(cells(first_card(page, "devices"))[0]).split())


def test_a_script_that_searches_gets_its_source_shown_and_is_not_run_again(
    device, db, tmp_path, visit
):
    script = tmp_path / "script.py"
    script.write_text(
        "import tuner\nfrom support import doubling\n"
        "tuner.tune(**doubling(name='scripted', options='-cl-mad-enable'), trials=1)\n"
        "raise SystemExit('the script went on')\n"
    )
    with pytest.warns(UserWarning, match="line 3, starts a search, which was not run"):
        space = catalog.resolve(script)
    assert not db.exists()
    store(db, space, device, None, ({}, 2), ({"WG": 64}, 1))
    # The other database gets the source too, and under this name no space is at hand.
    sql(db, "UPDATE searches SET space = 'unknown'")
    tuner.import_(db, db=tmp_path / "other.db")
    sql(db, "UPDATE searches SET space = 'scripted'")
    for options in ({"db": tmp_path / "other.db"}, {"space": script}):
        shown = fold(visit(**options), "Source of the winner").text_content()
        assert all(text in shown for text in ("y[i] = 2 * x[i]", "-cl-mad-enable"))
    assert sql(db, "SELECT count(*) FROM runs") == [(1,)]


def test_thousands_of_trials_are_plotted_as_boxes(tmp_path, visit):
    rng = random.Random(0)
    grid = itertools.product((1, 2, 4), range(2000))
    rows = "".join(f"{vec},{n},{rng.uniform(1, 9) * 4 / vec}\n" for vec, n in grid)
    tuner.import_(saved(tmp_path, "a.csv", f"vec,n,time_ms\n{rows}"), space="s", device_name="A")
    card = unfold(first_card(visit()))
    by_vec, by_n = (card.get_by_role("img", name=f"time, ms by {x}") for x in ("vec", "n"))
    assert (by_vec.locator(".box").count(), by_n.locator(".box").count()) == (3, 12)
    assert card.locator("svg *").count() < 150
    medians = by_vec.locator(".box").evaluate_all("all => all.map(box => box.getAttribute('d'))")
    slowest, middle, fastest = (float(re.findall(r" ([\d.]+)h", path)[-1]) for path in medians)
    # Each doubling halves the time, which is one equal step on a log scale. Half of the table's
    # rows were picked for their speed, and must not count.
    assert fastest - middle == pytest.approx(middle - slowest, rel=0.15)
