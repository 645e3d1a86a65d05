"""The chat page, in headless Chromium. Screenshots are left in each test's temporary folder."""

import os
import shutil

import pytest
import servers
from servers import speaking, until

from kogen.serve.server import listen

pytest.importorskip("selenium")
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script> 東京'
# Notes the body of each request. `breakConnection()` fails the last one as a network would.
RECORD_REQUESTS = """
    const send = fetch;
    window.requests = [];
    window.fetch = (path, options) => {
      if (!options.body) return send(path, options);
      const network = new AbortController();
      window.breakConnection = () => network.abort(new TypeError("Failed to fetch"));
      requests.push(JSON.parse(options.body));
      return send(path, { ...options, signal: AbortSignal.any([options.signal, network.signal]) });
    };
"""


@pytest.fixture(scope="module")
def chromium():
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


@pytest.fixture(scope="module")
def shared_site(tiny, tmp_path_factory):
    with speaking(tiny("llama"), tmp_path_factory.mktemp("playground")) as site:
        yield site


@pytest.fixture
def site(shared_site):
    until(lambda: shared_site.load() == (0, 0))
    shared_site.kernel.say("Hello")
    return shared_site


@pytest.fixture
def browser(chromium):
    """In a new tab, since a tab keeps its conversation."""
    first = chromium.current_window_handle
    chromium.switch_to.new_window("tab")
    chromium.get_log("browser")
    yield chromium
    for handle in set(chromium.window_handles) - {first}:
        chromium.switch_to.window(handle)
        chromium.close()
    chromium.switch_to.window(first)


@pytest.fixture
def page(browser, site):
    return Page(browser, site)


class Page:
    def __init__(self, browser, site):
        self.browser, self.run = browser, browser.execute_script
        browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": RECORD_REQUESTS})
        browser.get(site.url)
        until(lambda: self["model"].text != "Connecting…")

    def __getitem__(self, name):
        return self.browser.find_element("id", name)

    def say(self, text):
        until(self["send"].is_enabled)
        self["message"].send_keys(text, Keys.ENTER)

    def chat(self, text):
        self.say(text)
        self.wait_for_the_end()

    def wait_for_the_end(self):
        until(lambda: not self["stop"].is_displayed())

    def paste(self, name, text):
        self.run("arguments[0].value = arguments[1]", self[name], text)

    def value(self, name):
        return self[name].get_property("value")

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map((one) => one.textContent)", selector)

    def press(self, label):
        self.browser.find_element("xpath", f"//button[text()='{label}' and not(@hidden)]").click()

    def resize(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 900}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    @property
    def requests(self):
        return self.run("return requests")

    @property
    def last_messages(self):
        return [message["content"] for message in self.requests[-1]["messages"]]


def test_a_conversation(page, site, browser, tmp_path):
    site.kernel.say(f"This stays text:\n{MARKUP}")
    page.chat("<b>Show</b> me some markup.")
    assert "cached" in page.texts(".assistant small")[0]
    assert page.texts(".turn p") == ["<b>Show</b> me some markup.", f"This stays text:\n{MARKUP}"]
    assert not page.texts(".turn p *") and browser.title == "kogen playground"

    site.kernel.say("The moon goes round the earth. " * 30, rate=40)
    stopped = site.metric("requests_total", status="499")
    page.say("Go on.")
    until(lambda: page["count"].text.isdigit() and int(page["count"].text) > 120)
    assert 25 < float(page["rate"].text) < 60 and page["first"].text.endswith("s")
    assert MARKUP in site.kernel.prompts[0]
    colours = set()
    for scheme in ("light", "dark"):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        colours.add(page.run("return getComputedStyle(document.body).backgroundColor"))
        browser.save_screenshot(tmp_path / f"{scheme}.png")
    assert len(colours) == 2
    page["stop"].click()
    until(lambda: site.metric("requests_total", status="499") == stopped + 1)
    until(lambda: page.texts(".assistant small")[-1] == "stopped")
    assert browser.get_log("browser") == []  # A breach of the content security policy would be here.

    page["clear"].click()
    assert not page.texts(".turn")
    page["undo"].click()
    assert len(page.texts(".turn")) == 4 and not page["undo"].is_displayed()


def test_the_cursor_stays_in_system_when_a_reply_ends(page, site, browser):
    site.kernel.say("Hello " * 600, rate=20)
    page.say("Hi")
    page["system"].send_keys("Be ")
    assert page["stop"].is_displayed()
    site.kernel.rate = 1e5
    page.wait_for_the_end()
    browser.switch_to.active_element.send_keys("brief")
    assert (page.value("system"), page.value("message")) == ("Be brief", "")


def test_a_failed_message_is_kept_beside_the_next(page, site, browser, tmp_path):
    site.kernel.say("Hello", rate=0)
    page.say("First")
    page["message"].send_keys("Second")
    page.run("breakConnection()")
    page.wait_for_the_end()
    browser.save_screenshot(tmp_path / "unsent.png")
    browser.refresh()
    assert page.texts(".turn p") == page.texts(".unsent p") == ["First"] and page.value("message") == "Second"

    until(lambda: site.load() == (0, 0))
    site.kernel.say("Hello")
    page.press("Send again")
    page.wait_for_the_end()
    assert page.texts(".turn p") == ["First", "Hello"] and page.value("message") == "Second"


def test_an_unsent_message_is_no_part_of_the_history_and_can_be_edited(page, site):
    site.kernel.say("Hello", rate=0)
    page.say("First")
    page["message"].send_keys("Second")
    page["stop"].click()
    until(lambda: site.load() == (0, 0))
    site.kernel.say("Hello")
    page.chat("")
    assert page.last_messages == ["Second"]
    page["message"].send_keys("Third")
    page.press("Edit")
    assert page.value("message") == "First\n\nThird" and page.texts(".turn p") == ["Second", "Hello"]


def test_a_double_click_on_send_gives_one_whole_reply(page, site, browser):
    site.kernel.say("Hello", rate=10)
    page["message"].send_keys("Hi")
    ActionChains(browser).move_to_element(page["send"]).click().pause(0.1).click().perform()
    page.wait_for_the_end()
    assert page.texts(".turn p") == ["Hi", "Hello"] and len(page.requests) == 1


def test_the_wait_shows_work_and_a_stop_there_leaves_no_turn(page, site, browser, tmp_path):
    site.kernel.say("Hello", rate=0)
    page.say("Hi")
    assert browser.find_element("css selector", ".assistant").text == "Working…"
    browser.save_screenshot(tmp_path / "working.png")
    page["stop"].click()
    page.wait_for_the_end()
    assert not page.texts(".turn") and page.value("message") == "Hi"
    until(lambda: site.load() == (0, 0))
    site.kernel.say("")
    page.chat(" there")
    assert page.last_messages == ["Hi there"]
    assert not page.texts(".turn") and page.value("message") == "Hi there" and "empty" in page["problem"].text


def test_a_reload_keeps_the_conversation_and_the_settings(page, site, browser):
    typed = {"system": "Be brief.", "temperature": "0.25", "limit": "900"}
    for name, text in typed.items():
        page[name].send_keys(text)
    page.chat("Hi")
    site.kernel.say("Go " * 300, rate=20)
    page.say("More")
    until(lambda: len(page.texts(".turn p")) == 4)
    page["message"].send_keys("A draft")
    browser.refresh()
    assert {name: page.value(name) for name in typed} == typed and page.value("message") == "A draft"
    *whole, partial = page.texts(".turn p")
    assert whole == ["Hi", "Hello", "More"] and partial.startswith("G")
    until(lambda: site.load() == (0, 0))
    site.kernel.say("Hello")
    page.chat("")
    assert page.last_messages == ["Be brief.", *whole, partial, "A draft"]


def test_a_reload_before_the_first_token_keeps_the_message(page, site, browser):
    site.kernel.say("Hello", rate=0)
    page.say("Hi")
    browser.refresh()
    assert not page.texts(".turn") and page.value("message") == "Hi"


def test_it_says_when_the_browser_stores_nothing(page):
    page.run("Storage.prototype.setItem = () => { throw new DOMException('', 'QuotaExceededError'); }")
    page.chat("Hi")
    assert page["unsaved"].is_displayed() and page.texts(".turn p") == ["Hi", "Hello"]


def test_only_settings_that_are_set_are_sent(page):
    page.chat("Hi")
    assert not {"temperature", "max_tokens", "top_p"} & set(page.requests[0])
    page["temperature"].send_keys("0")
    page["limit"].send_keys("2")
    page.chat("Hi")
    assert (page.requests[1]["temperature"], page.requests[1]["max_tokens"]) == (0, 2)
    assert "cut off at Max tokens" in page.texts(".assistant small")[1] and not page["problem"].is_displayed()


def test_each_tab_has_a_cache_key_of_its_own(page, browser):
    def key():
        page.chat("Hi")
        return page.requests[-1]["prompt_cache_key"]

    first, tabs = key(), set(browser.window_handles)
    browser.refresh()
    assert key() == first and len(first) == 32
    page.run("open(location.href)")  # As a duplicated tab does, this one starts with a copy of the storage.
    browser.switch_to.window(until(lambda: set(browser.window_handles) - tabs).pop())
    until(lambda: len(page.texts(".turn")) == 4)
    page.run(RECORD_REQUESTS)
    assert key() != first


def test_it_follows_a_server_that_is_restarted(browser, tiny, tmp_path, monkeypatch):
    with speaking(tiny("llama"), tmp_path / "first") as site:
        page = Page(browser, site)
        page.chat("Hi")
    monkeypatch.setattr(servers, "listen", lambda host, _, port=site.port: listen(host, port))
    with speaking(tiny("llama"), tmp_path / "second", name="second"):
        page.chat("Again")
        assert page.texts(".turn p") == ["Hi", "Hello", "Again", "Hello"] and page["model"].text.startswith("second")
    page.chat("Anyone?")
    assert "Check that `kogen serve` is running" in page["problem"].text and page.value("message") == "Anyone?"
    with speaking(tiny("llama"), tmp_path / "third", name="third"):
        until(lambda: page["model"].text.startswith("third") and not page["problem"].is_displayed())
        page.chat("")
        assert page.texts(".turn p")[-2:] == ["Anyone?", "Hello"]


def test_a_full_context_offers_a_new_chat(page, site, browser, tmp_path):
    page.paste("message", "a" * 5000)
    page.chat("")
    assert "shorten" in page["problem"].text and not page["restart"].is_displayed()  # A new chat would not help.
    assert len(page.value("message")) == 5000

    site.kernel.say("word " * 100)
    page.paste("message", "a " * 2000)
    page.chat("")
    assert "the context is full" in page.texts(".assistant small")[0] and page["restart"].is_displayed()
    page.chat("Go on")
    browser.save_screenshot(tmp_path / "full.png")
    assert "shorten" not in page["problem"].text
    page["restart"].click()
    assert not page.texts(".turn") and page.value("message") == "Go on"
    page.chat("")
    assert page.last_messages == ["Go on"] and not page["problem"].is_displayed()


def test_code_is_in_fixed_width_and_stays_text(page, site, browser):
    listing = f"def f():\n    return '{MARKUP}'\n```"
    site.kernel.say(f"Call `f(<i>)`:\n````<b>py\n{listing}\n````\nor\n~~~\nnot closed")
    page.chat("  indented")
    assert page.texts(".turn code") == ["f(<i>)", listing, "not closed"] and page.last_messages == ["  indented"]
    fonts = page.run("return [...document.querySelectorAll('code')].map((one) => getComputedStyle(one).fontFamily)")
    assert all(font.endswith("monospace") for font in fonts)
    assert not page.texts(".turn :is(img, script, b, i)") and browser.title == "kogen playground"


MARKDOWN = """\
# Plan
Some **bold `code`**, *light* and ~~old~~ words, and [a link](https://example.com/a_(b)).

3. Third
   - inner
     ```sh
     ls *
     ```
7. Seventh

> Quoted

| a | b |
|---|--:|
| `x \\| y` | 2 | extra |

---"""
NO_MARKDOWN = (
    r"2*3*4 or 2 * 3, snake_case_name, __init__, \(x_1\) in C:\dir, **open, a | b"
    f"\n#hash [x](javascript:alert(1)) [y](data:text/html,a) {MARKUP}"
)


def test_markdown_is_rendered_and_loses_nothing(page, site, browser, tmp_path):
    reply = f"{MARKDOWN}\n{NO_MARKDOWN}\n\n![chart](http://127.0.0.1:{site.port}/image)"
    site.kernel.say(reply)
    page.chat("# Keep **this**")
    browser.save_screenshot(tmp_path / "markdown.png")
    assert page.texts(".user p") == ["# Keep **this**"] and NO_MARKDOWN in page.texts(".assistant p")
    shown = {"h2": "Plan", "strong > code": "code", "em": "light", "del": "old", "blockquote": "Quoted", "hr": ""}
    shown |= {"ol ul pre": "ls *", "li[value='7']": "Seventh", "th.right": "b", "td code": "x | y"}
    assert {selector: page.texts(f".assistant {selector}") for selector in shown} == {k: [v] for k, v in shown.items()}
    assert page.texts("td")[-1] == "extra"
    links = page.run("return [...document.links].map((one) => [one.textContent, one.href, one.rel])")
    assert [link[0] for link in links] == ["a link", "chart"]
    assert links[0][1:] == ["https://example.com/a_(b)", "noopener noreferrer"]
    assert not page.texts(".turn :is(img, script)") and browser.get_log("browser") == []
    page.press("Source")
    assert page.texts(".assistant p") == [reply]


@pytest.mark.full
def test_marks_that_never_close_do_not_stall_the_page(page):
    script = """
        const [pieces, done] = arguments;
        import("./playground-markdown.js").then(({ markdownBlocks }) => done(pieces.map((piece) => {
          const start = performance.now();
          for (const block of markdownBlocks(piece.repeat(20000 / piece.length))) block.make();
          return performance.now() - start;
        })));
    """
    pieces = ["**a ", "*a **b ", "`` `a", "[a](http://", "> ", "- a\n  ", "- ", "|\n", "_a ", " ", "-"]
    assert max(page.browser.execute_async_script(script, pieces)) < 2000


def test_reasoning_is_folded_away_kept_and_sent_back(page, site, browser, tmp_path):
    site.kernel.say("<think>\nA *draft*.\n</think>\n\nThe answer.")
    page.chat("Hi")
    browser.refresh()
    fold = browser.find_element("css selector", ".assistant .reasoning")
    assert fold.text == "Reasoning" and page.texts(".assistant > div p") == ["The answer."]
    fold.find_element("tag name", "summary").click()
    assert fold.text == "Reasoning\nA draft."

    site.kernel.say("<think>" + "Hm. " * 20)
    page["limit"].send_keys("20")
    page.chat("Again")
    sent_back = page.requests[-1]["messages"][1]
    assert sent_back == {"role": "assistant", "content": "The answer.", "reasoning_content": "A *draft*."}
    browser.save_screenshot(tmp_path / "reasoning.png")
    last = browser.find_elements("css selector", ".assistant")[-1].text
    assert "Hm. Hm." in last and "no answer followed the reasoning · cut off at Max tokens" in last
    page.chat("Go on")
    assert not page["problem"].is_displayed() and len(page.texts(".turn")) == 6


def test_the_conversation_has_room_on_every_screen(page, site, browser, tmp_path):
    site.kernel.say(f"Use `sorted`:\n```python\ndef first(words):\n    return sorted({'words + ' * 12}[])\n```\nDone.")
    page.chat("How do I sort a list?")
    for width, height in ((1280, 800), (375, 667), (667, 375), (844, 300)):
        page.resize(width, height)
        until(lambda small=width < 900: page["system"].is_displayed() != small)
        browser.save_screenshot(tmp_path / f"{width}x{height}.png")
        assert page["scroller"].size["height"] > 0.55 * height
        assert page.run("return [document.documentElement, scroller].every((one) => one.scrollWidth <= innerWidth)")
    page["settings"].find_element("tag name", "summary").click()
    browser.save_screenshot(tmp_path / "unfolded.png")
    assert page["system"].is_displayed()


def test_it_asks_for_the_key_and_stores_it_nowhere(browser, tiny, tmp_path):
    with speaking(tiny("llama"), tmp_path, api_key="sesame") as site:
        page = Page(browser, site)
        until(page["key"].is_displayed)
        page["key"].send_keys("wrong", Keys.ENTER)
        until(lambda: page["problem"].text == "That key is wrong.")
        browser.save_screenshot(tmp_path / "key.png")
        page["key"].send_keys("sesame", Keys.ENTER)
        page.chat("Hi")
        assert not page["key"].is_displayed() and not page["problem"].is_displayed() and not page.value("key")
        browser.refresh()
        until(page["key"].is_displayed)
        assert page.texts(".turn p") == ["Hi", "Hello"]
        stored = page.run("return JSON.stringify([sessionStorage, localStorage, document.cookie, location.href])")
        assert "Hello" in stored and "sesame" not in stored
