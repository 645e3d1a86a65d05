"""The chat page, in headless Chromium. Screenshots are left in each test's temporary folder."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.keys import Keys
from servers import speaking, until

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script> **東京**'


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    offline += ["--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    for flag in ("--headless", "--disable-gpu", "--window-size=1000,760", *offline):
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


class Page:
    def __init__(self, browser, site):
        self.browser = browser
        browser.get(site.url)

    def __getitem__(self, name):
        return self.browser.find_element("id", name)

    def say(self, text):
        until(self["send"].is_enabled)
        self["message"].send_keys(text, Keys.ENTER)

    def texts(self, selector):
        return [element.text for element in self.browser.find_elements("css selector", selector)]


def test_a_conversation(browser, tiny, tmp_path):
    with speaking(tiny("llama"), tmp_path) as site:
        page = Page(browser, site)
        site.kernel.say(f"This stays text:\n{MARKUP}")
        page.say("<b>Show</b> me some markup.")
        until(lambda: "cached" in "".join(page.texts(".assistant small")))
        assert page.texts(".turn p") == ["<b>Show</b> me some markup.", f"This stays text:\n{MARKUP}"]
        assert not page.texts(".turn p *") and browser.title == "kogen playground"

        site.kernel.say("The moon goes round the earth. " * 30, rate=40)
        page.say("Go on.")
        until(lambda: page["count"].text.isdigit() and int(page["count"].text) > 120)
        assert 25 < float(page["rate"].text) < 60 and page["first"].text.endswith("s")
        assert MARKUP in site.kernel.prompts[0]
        colours = set()
        for scheme in ("light", "dark"):
            features = [{"name": "prefers-color-scheme", "value": scheme}]
            browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
            colours.add(browser.execute_script("return getComputedStyle(document.body).backgroundColor"))
            browser.save_screenshot(tmp_path / f"{scheme}.png")
        assert len(colours) == 2
        page["stop"].click()
        until(lambda: site.metric("requests_total", status="499") == 1)
        until(lambda: page.texts(".assistant small")[-1] == "stopped")
        assert browser.get_log("browser") == []  # A breach of the content security policy would be here.

        browser.execute_script("document.getElementById('message').value = 'a'.repeat(5000)")
        page["send"].click()
        until(lambda: "no room for a reply" in page["problem"].text)
        assert len(page.texts(".turn")) == 4 and len(page["message"].get_property("value")) == 5000
        browser.execute_cdp_cmd(
            "Emulation.setDeviceMetricsOverride", {"width": 375, "height": 700, "deviceScaleFactor": 1, "mobile": True}
        )
        browser.save_screenshot(tmp_path / "narrow.png")
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
        page["clear"].click()
        assert not page.texts(".turn")


def test_it_asks_for_the_key(browser, tiny, tmp_path):
    with speaking(tiny("llama"), tmp_path, api_key="sesame") as site:
        page = Page(browser, site)
        until(page["key"].is_displayed)
        page["key"].send_keys("wrong", Keys.ENTER)
        until(lambda: page["problem"].text == "That key is wrong.")
        browser.save_screenshot(tmp_path / "key.png")
        page["key"].send_keys("sesame", Keys.ENTER)
        page.say("Hi")
        until(lambda: page.texts(".assistant p") == ["Hello"])
        assert not page["key"].is_displayed() and not page["problem"].is_displayed()
