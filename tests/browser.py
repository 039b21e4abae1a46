"""A real browser: Chromium and its driver, from the PATH."""

import json
import os
import shutil
from contextlib import contextmanager

from selenium import webdriver

FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
)
FLAGS += " disable-sync disable-dev-shm-usage hide-scrollbars"


def find_browser():
    """The browser and its driver, or None."""
    found = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    return found if all(found) else None


class Browser(webdriver.Chrome):
    def show(self, page, width=1200, dark=False, scripts=True, height=900):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        scheme = {"name": "prefers-color-scheme", "value": "dark" if dark else "light"}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [scheme]})
        self.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": not scripts})
        self.get("about:blank")
        self.get_log("performance"), self.get_log("browser")
        self.get(page.as_uri())

    def all(self, selector, within=None):
        return (within or self).find_elements("css selector", selector)

    def requested(self):
        """Every address since `show`, even if the page's policy refused it."""
        events = (json.loads(entry["message"])["message"] for entry in self.get_log("performance"))
        return [
            one["params"]["request"]["url"] for one in events if one["method"] == "Network.requestWillBeSent"
        ]


@contextmanager
def open_browser():
    binary, driver = find_browser()
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for flag in [*FLAGS.split(), *["no-sandbox"] * (os.geteuid() == 0)]:  # it refuses root otherwise
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"performance": "ALL", "browser": "ALL"})
    with Browser(options, webdriver.ChromeService(driver)) as browser:
        yield browser
