"""The HTML page, clicked in headless Chromium."""

import shutil

import pytest

from tests.helpers import hostile_graph

BROWSERS = ("chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        pytest.skip("there is no Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, tmp_path):
    page, trouble = browser.new_page(viewport={"width": 1280, "height": 900}, offline=True), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("dialog", lambda dialog: trouble.append(dialog.message))
    page.on(
        "request", lambda request: request.url.startswith("file:") or trouble.append(request.url)
    )

    def open_graph(graph):
        graph.save(tmp_path / "net.html")
        page.goto((tmp_path / "net.html").as_uri())
        return page

    yield open_graph
    page.close()
    assert trouble == []


def names(page, selector):
    return page.eval_on_selector_all(selector, "all => all.map(each => each.dataset.name)")


def camera(page):
    return page.evaluate("({...camera})")


def test_a_click_shows_details_and_lights_up_neighbours(show, resnet):
    page = show(resnet)
    page.click('.tile[data-name="layer1.1.conv1"]')
    assert "kernel_size=(3, 3)" in page.inner_text("#details")
    assert names(page, ".tile.feeds") == resnet.producers("layer1.1.conv1")
    assert names(page, ".tile.fed") == ["layer1.1.bn1"]
    page.click("#details dd.feeds button")
    assert names(page, ".tile.selected") == ["bn1"]


def test_skips_on_and_off(show, resnet):
    page = show(resnet)
    assert (page.locator(".edge").count(), page.locator(".edge.skip").count()) == (45, 0)
    page.check("#skips")
    assert (page.locator(".edge").count(), page.locator(".edge.skip").count()) == (60, 15)


def test_modules_open_and_close(show, resnet):
    page = show(resnet)
    page.click('[data-name="layer1"] .handle', position={"x": 20, "y": 8})
    assert names(page, ".tile.closed") == ["layer1"]
    page.click(".tile.closed")
    assert page.locator(".tile").count() == 43
    page.click("#close-all")
    assert names(page, ".tile") == list(resnet.view(depth=1))


def test_pan_zoom_keyboard_and_theme(show, resnet):
    page = show(resnet)
    start = camera(page)
    page.mouse.move(40, 300)
    page.mouse.down()
    page.mouse.move(90, 330)
    page.mouse.up()
    assert camera(page)["x"] == pytest.approx(start["x"] + 50)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -200)
    page.keyboard.up("Control")
    page.wait_for_function(f"camera.zoom > {start['zoom']}")
    for key in "jjjj":
        page.keyboard.press(key)
    assert names(page, ".tile.selected") == ["layer1.0.conv1"]
    page.keyboard.press("Backspace")
    assert names(page, ".tile.selected") == ["layer1.0"]
    page.keyboard.press("Enter")
    assert names(page, ".tile.selected") == ["layer1.0.conv1"]
    background = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(background) == "rgb(255, 255, 255)"
    page.keyboard.press("t")
    assert page.evaluate(background) == "rgb(20, 23, 28)"


def test_repeats_open_and_search_reaches_into_them(show, llama, tmp_path):
    page = show(llama)
    assert (tmp_path / "net.html").stat().st_size < 2_000_000
    folded = page.locator(".tile").count()
    assert folded < 20
    page.keyboard.press("/")
    page.keyboard.type("RMSNorm")
    assert page.inner_text("#matches") == "161 found"
    page.fill("#search", "layers.57.mlp.up")
    page.press("#search", "Enter")
    assert names(page, ".tile.selected") == ["model.layers.57.mlp.up_proj"]
    assert page.locator(".tile").count() == len(llama)
    page.check("#skips")
    assert page.locator(".edge.skip").count() > 0
    page.locator(".repeat > .handle").dispatch_event("click")
    assert page.locator(".tile").count() == folded


def test_users_text_stays_text(show):
    page = show(hostile_graph())
    page.locator(".tile").nth(1).click()
    assert "</script><script>alert(1)</script>" in page.inner_text("#details h2")
    assert (page.locator("script").count(), page.locator("b").count()) == (2, 0)
