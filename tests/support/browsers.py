"""Headless Chromium and Firefox, both driven over WebDriver. Neither can reach anything but loopback."""

import contextlib
import os
import shutil
import socket
import time

from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput

PROGRAMS = {"chromium": ("chromium", "chromedriver"), "firefox": ("firefox-esr", "geckodriver")}
_PATIENCE_S = 90

_CHROMIUM_FLAGS = """--headless --no-sandbox --disable-gpu --disable-quic --disable-dev-shm-usage --no-pings
    --disable-background-networking --disable-component-update --disable-breakpad --disable-sync
    --disable-domain-reliability --disable-extensions --disable-smooth-scrolling"""
_FIREFOX_OFF = """toolkit.telemetry.enabled toolkit.telemetry.unified datareporting.healthreport.uploadEnabled
    datareporting.policy.dataSubmissionEnabled datareporting.usage.uploadEnabled app.update.enabled
    app.normandy.enabled extensions.update.enabled media.gmp-manager.updateEnabled
    network.captive-portal-service.enabled network.connectivity-service.enabled dom.push.connection.enabled
    browser.safebrowsing.malware.enabled browser.safebrowsing.phishing.enabled network.proxy.failover_direct
    browser.region.update.enabled general.smoothScroll fission.autostart dom.ipc.processPrelaunch.enabled"""

# It runs before the page's own scripts. The page then polls five times as often, so tests wait less.
_PRELOAD = """() => {
    window.faults = [];
    addEventListener("error", (event) => faults.push(event.message));
    addEventListener("unhandledrejection", (event) => faults.push(`${event.reason} ${event.reason.stack}`));
    addEventListener("securitypolicyviolation", (event) => faults.push(event.violatedDirective));
    const slowly = setTimeout;
    window.setTimeout = (action, ms) => slowly(action, ms / 5);
}"""


@contextlib.contextmanager
def started(name):
    """Both programs are named, so Selenium's manager, which would download and report, never runs."""
    program, driver_program = map(shutil.which, PROGRAMS[name])
    with socket.socket() as dead_end:  # a proxy that refuses whatever the settings have not turned off
        dead_end.bind(("127.0.0.1", 0))
        start = _chromium if name == "chromium" else _firefox
        with start(program, driver_program, dead_end.getsockname()[1]) as driver:
            yield driver


def _chromium(program, driver_program, proxy_port):
    options = webdriver.ChromeOptions()
    options.binary_location, options.enable_bidi = program, True
    for flag in (*_CHROMIUM_FLAGS.split(), f"--proxy-server=127.0.0.1:{proxy_port}"):
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(driver_program))


def _firefox(program, driver_program, proxy_port):
    options = webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = program, True
    options.add_argument("--headless")
    preferences = dict.fromkeys(_FIREFOX_OFF.split(), False)
    preferences |= {"services.settings.server": "data:,#remote-settings-dummy/v1", "network.proxy.type": 1}
    for scheme in ("http", "ssl"):
        preferences |= {f"network.proxy.{scheme}": "127.0.0.1", f"network.proxy.{scheme}_port": proxy_port}
    for preference in preferences.items():
        options.set_preference(*preference)
    variables = {"MOZ_REMOTE_SETTINGS_DEVTOOLS": "1", "MOZ_CRASHREPORTER_DISABLE": "1"}
    return webdriver.Firefox(options, webdriver.FirefoxService(driver_program, env=os.environ | variables))


def eventually(read, holds=bool):
    deadline, found = time.monotonic() + _PATIENCE_S, None
    while True:
        with contextlib.suppress(StaleElementReferenceException):
            if holds(found := read()):
                return found
        assert time.monotonic() < deadline, f"still {found!r}"
        time.sleep(0.1)


class Page:
    """The browser's one tab. Elements are named by CSS selectors, and whatever looks for one waits for it."""

    def __init__(self, driver):
        self.driver = driver

    def prepare(self):
        self.driver.script.add_preload_script(_PRELOAD)
        return self

    def open(self, url, width=1400, height=900):
        self.driver.get("about:blank")
        self.resize(width, height)
        self.driver.get(url)
        return self

    def resize(self, width, height):
        tab, size = self.driver.current_window_handle, {"width": width, "height": height}
        self.driver.browsing_context.set_viewport(context=tab, viewport=size)

    def js(self, expression, *arguments):
        return self.driver.execute_script(f"return {expression}", *arguments)

    def faults(self):
        """Script errors, broken policies, and requests to another origin."""
        foreign = "performance.getEntriesByType('resource').filter((r) => !r.name.startsWith(origin))"
        return self.js(f"[...faults, ...{foreign}.map((request) => request.name)]")

    def find(self, selector, text=""):
        script = (
            "[...document.querySelectorAll(arguments[0])].find((e) => e.textContent.includes(arguments[1]))"
        )
        return eventually(lambda: self.js(script, selector, text))

    def each(self, selector, expression):
        """An expression of `e`, for each match."""
        return self.js(f"[...document.querySelectorAll(arguments[0])].map((e) => {expression})", selector)

    def texts(self, selector):
        return self.each(selector, "e.textContent")

    def expect(self, selector, *texts):
        """Waits until the matches have exactly these texts."""
        eventually(lambda: self.texts(selector), lambda found: found == list(texts))

    def expect_in(self, selector, text):
        eventually(lambda: self.texts(selector), lambda found: any(text in each for each in found))

    def box(self, selector):
        return self.js("arguments[0].getBoundingClientRect().toJSON()", self.find(selector))

    def click(self, selector, text=""):
        self.find(selector, text).click()

    def choose(self, selector, value):
        eventually(lambda: value in self.each(f"{selector} option", "e.value"))
        menu = self.find(selector)
        self.js("[...arguments[0].options].find((each) => each.value === arguments[1])", menu, value).click()

    def press(self, *keys):
        webdriver.ActionChains(self.driver).send_keys(*keys).perform()

    def focused(self):
        return self.driver.switch_to.active_element

    def pointer(self, *steps, kind="mouse"):
        """Each step is "down", "up", or a selector and a share of that element's width to move to."""
        actions = ActionBuilder(self.driver, mouse=PointerInput(kind, kind), duration=0)
        for step in steps:
            if isinstance(step, str):
                getattr(actions.pointer_action, f"pointer_{step}")()
            else:
                box = self.box(step[0])
                x, y = box["left"] + step[1] * box["width"], box["top"] + box["height"] / 2
                actions.pointer_action.move_to_location(round(x), round(y))
        actions.perform()

    def tap(self, selector, share=0.5):
        self.pointer((selector, share), "down", "up", kind="touch")
