import shutil

import pytest
from foreign import saved, table
from playwright.sync_api import sync_playwright
from support import DATA, cltune, store

import tuner
from tuner.space import catalog

HOSTILE = ["<script>alert(1)</script>", "=1+1", "$\\frac$ <img src=x>", "顯示卡"]
PHONE = {"width": 360, "height": 740}


@pytest.fixture
def visit():
    """Opens a page as a phone would. Gives it, with whatever it logged, fetched or asked."""
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.fail("This test needs Chromium on the PATH. scripts/setup dev installs it.")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)

        def opened(path):
            page, events = browser.new_page(viewport=PHONE), []
            for kind in ("console", "pageerror", "dialog"):
                page.on(kind, lambda event: events.append(str(event)))
            page.on("request", lambda request: events.append(request.url))
            page.goto(path.as_uri(), wait_until="load")
            return page, events

        yield opened
        browser.close()


def test_the_report_opens_offline_and_names_stay_text(db, device, tmp_path, monkeypatch, visit):
    monkeypatch.delenv("CLTUNE_RESULTS")
    for name in HOSTILE:
        text = table().replace("tile", "<b>tile</b>")
        tuner.import_(saved(tmp_path, "a.csv", text), space="<i>x", device_name=name)
    out = tmp_path / "report.html"
    store(db, DATA / "many.py", device, 1000, ({}, 1.0))
    spaces = ["--space", "convolution", "--space", "<i>x", "--space", DATA / "many.py"]
    cltune("report", "--out", out, *spaces)
    page, events = visit(out)
    assert events == [out.as_uri()]
    assert page.locator("script, img, b, i").count() == 0
    text = page.inner_text("body")
    assert all(name in text for name in [*HOSTILE, "<b>tile</b>"])
    drawn = page.eval_on_selector_all("[role=img]:has(svg)", "all => all.map(e => e.ariaLabel)")
    assert {"Each winner on each device", "Search progress", "Parameter importance"} < {*drawn}
    assert {"Roofline", "Failed trials"} < {*drawn}
    assert all(heading in text for heading in ("Time by phase", "Probe curves", "Optima"))
    sources = page.locator("details code").all_text_contents()
    # The source of a starter result is shown only while its template is current.
    shipped = tuner.compare("convolution")
    is_current = shipped.template == catalog.resolve("convolution").fingerprint
    assert len(sources) == 1 + len(shipped.devices) * is_current
    assert all("__kernel" in source for source in sources)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    heights = "all => all.map(e => e.getBoundingClientRect()).map(r => Math.min(r.height, 99))"
    assert min(page.eval_on_selector_all("svg text", heights)) >= 10


def test_a_stored_name_is_never_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, "trap.py", "open('sprung', 'w')")
    tuner.import_(saved(tmp_path, "a.csv", table()), space="trap.py", device_name="A")
    assert "trap.py" in tuner.report().read_text()
    assert not (tmp_path / "sprung").exists()


def test_wrong_requests(tmp_path, db):
    with pytest.raises(tuner.RequestError, match="nothing to report"):
        tuner.report(tmp_path / "a.html", space="all")
    with pytest.raises(tuner.RequestError, match="is the database"):
        tuner.report(db)
    with pytest.raises(tuner.RequestError, match="No search of 'gemm'"):
        tuner.report(tmp_path / "a.html", space="gemm")
    # Matplotlib makes that folder when it is first imported.
    assert [path for path in tmp_path.iterdir() if path.name != "config"] == []
