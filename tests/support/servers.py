"""Live servers on loopback, and a kernel that says what a test tells it to."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager

import openai
from checkpoints import copy_with
from prometheus_client.parser import text_string_to_metric_families
from tokenizer_files import BOS, add_tokenizer

from benchmarks.serving.paced import PacedKernel, paced_backend
from kogen.serve.server import Server, listen
from kogen.serve.settings import ServerSettings
from kogen.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "Hi"}]
TOOL_TEMPLATE = (
    "{% if tools %}Call with <tool_call>: {{ tools | tojson }};{% endif %}{% if brief %}Be brief;{% endif %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ m.tool_call_id }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %};{% endfor %}a:"
)
# It shows reasoning and calls as the model wrote them, so each turn's prompt starts with the last one and its reply.
REASONING_TEMPLATE = (
    "{% if tools %}Call with <tool_call>: {{ tools | tojson }};{% endif %}"
    "{% if enable_thinking and reasoning_effort %}effort={{ reasoning_effort }};{% endif %}"
    "{% for m in messages %}{{ m.role }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %};"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not come about in time"
        time.sleep(0.01)
    return found


class Site:
    def __init__(self, port, key="none"):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120)

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(**{"model": "m", "messages": messages, **options})

    def complete(self, prompt, **options):
        return self.client.completions.create(model="m", prompt=prompt, **options)

    def send(self, path, body=None, headers=None):
        """Leaves the answer unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps({"model": "m", **body}) if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json", **(headers or {})}
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def fetch(self, path, body=None, headers=None):
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            data = response.read().decode()
        return response.status, json.loads(data) if "json" in response.headers["Content-Type"] else data

    def metric(self, name, **labels):
        samples = (
            one for family in text_string_to_metric_families(self.fetch("/metrics")[1]) for one in family.samples
        )
        return sum(one.value for one in samples if one.name == f"kogen_{name}" and labels.items() <= one.labels.items())

    def load(self):
        return self.metric("requests_running"), self.metric("requests_waiting")


@contextmanager
def serving(backend, api_key=None, **settings):
    keys = settings.setdefault("api_keys", (api_key,) if api_key else ())
    with listen("127.0.0.1", 0) as listener, closing(backend):
        site = Site(listener.getsockname()[1], keys[0] if keys else "none")
        site.server = server = Server(backend, ServerSettings(**{"name": "m", "grace_s": 0, **settings}))
        site.listener = listener
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with site.client:
                yield site
        finally:
            server.should_exit = True
            thread.join()


class Speaker(PacedKernel):
    """It answers every prompt with the text given to `say`, a byte a token, and then ends."""

    def __init__(self, folder, slots, context=4096):
        super().__init__(self._token, 0, slots, context)
        self.folder, self._tokenizer, self._prompts = folder, Tokenizer(folder), {}
        self.say("Hello")

    def say(self, text, rate=2000):
        """`text` may be a function of the prompt."""
        self._text, self.rate = text if callable(text) else lambda prompt: text, rate
        self._replies = {}
        self._prompts.clear()

    def start(self, orders, *drafting):
        super().start(orders, *drafting)
        for order, length in self._orders.values():
            self._prompts.setdefault(id(order.tokens), (order.tokens, length))  # A job keeps its list.

    @property
    def prompts(self):
        """Those that it has been given since `say`."""
        return [self._tokenizer.decode(tokens[:length]) for tokens, length in self._prompts.values()]

    @property
    def reply(self):
        """The tokens of the latest."""
        return list(self._replies.values())[-1]

    def _token(self, order, position):
        tokens, length = self._prompts[id(order.tokens)]
        if (reply := self._replies.get(id(tokens))) is None:
            text = self._text(self._tokenizer.decode(tokens[:length]))
            reply = self._replies[id(tokens)] = [*self._tokenizer.encode(text, add_special_tokens=False), BOS]
        return reply[min(position - length, len(reply) - 1)]


@contextmanager
def speaking(checkpoint, folder, template=TOOL_TEMPLATE, slots=2, context=4096, **settings):
    """A site whose `kernel` is a `Speaker`."""
    folder = add_tokenizer(copy_with(checkpoint, folder / "m", eos_token_id=BOS), template)
    kernel = Speaker(folder, slots, context)
    backend = paced_backend(str(folder), kernel)
    with serving(backend, **settings) as site:
        site.kernel, site.forget = kernel, backend._driver._runner.forget
        yield site
