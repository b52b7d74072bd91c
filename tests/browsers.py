"""Headless Chromium and Firefox behind the same few methods, for tests that run in both.

Playwright drives Chromium. It cannot drive a released Firefox, so Selenium does that.
"""

import shutil
from contextlib import contextmanager

import pytest

from tests.helpers import ROOT

WINDOW = {"width": 1440, "height": 800}
GEOMETRY = ROOT / "tests" / "page_geometry.js"


def program(*names):
    """Return the path of the first of these programs that is installed, or skip the test."""
    path = next(filter(None, map(shutil.which, names)), None)
    return path or pytest.skip(f"there is no {names[0]} on PATH")


@contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    path = program("chromium", "chromium-browser", "google-chrome")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


class Chromium:
    def __init__(self, browser):
        self._page = page = browser.new_page(viewport=WINDOW, offline=True)
        page.add_init_script(path=GEOMETRY)
        self.value, self.click, self.press = page.evaluate, page.click, page.keyboard.press
        self.type, self.reload = page.keyboard.type, page.reload

    def open(self, url):
        self._page.goto("about:blank")
        self._page.goto(url)

    def travel(self, steps):
        self.value(_TRAVEL % steps)


class Firefox:
    def __init__(self, driver):
        self._driver = driver

    def open(self, url):
        self._driver.get("about:blank")
        self._driver.get(url)
        self._driver.execute_script(GEOMETRY.read_text("utf-8"))

    def reload(self):
        self._driver.refresh()
        self._driver.execute_script(GEOMETRY.read_text("utf-8"))

    def value(self, expression):
        return self._driver.execute_script("return window.eval(arguments[0])", expression)

    def click(self, selector):
        self._driver.find_element("css selector", selector).click()

    def press(self, key):
        from selenium.webdriver import Keys

        names = {"Enter": Keys.ENTER, "Escape": Keys.ESCAPE, "Backspace": Keys.BACKSPACE}
        self.type(names.get(key, key))

    def type(self, text):
        from selenium.webdriver import ActionChains

        ActionChains(self._driver).send_keys(text).perform()

    def travel(self, steps):
        self.value(_TRAVEL % steps)


# Goes back or forward in the history, and waits until the page has followed.
_TRAVEL = "new Promise(done => { addEventListener('popstate', () => done()); history.go(%d); })"


@contextmanager
def opened(name):
    """Start the browser of this name, and yield its one tab."""
    if name == "chromium":
        with chromium() as browser:
            yield Chromium(browser)
        return
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.FirefoxOptions()
    options.add_argument("-headless")
    options.binary_location = program("firefox", "firefox-esr")
    with webdriver.Firefox(options, webdriver.FirefoxService(program("geckodriver"))) as driver:
        driver.set_window_size(WINDOW["width"], WINDOW["height"] + 90)
        yield Firefox(driver)
