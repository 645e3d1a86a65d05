"use strict";
// Whatever the server or the user wrote enters the page as text nodes, never as markup.

const $ = (id) => document.getElementById(id);
let key = "";  // Kept in memory only.
let model = null;
let messages = [];
let running = null;  // The AbortController of the reply in progress.

function complain(text) {
  $("problem").textContent = text;
  $("problem").hidden = !text;
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    $("unlock").hidden = false;
    $("key").focus();
    throw new Error(key ? "That key is wrong." : "");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

async function connect() {
  try {
    [model] = (await (await call("v1/models")).json()).data;
    $("model").textContent = `${model.id} on ${model.device}`;
    $("unlock").hidden = true;
    $("send").disabled = false;
    $("message").focus();
    complain("");
  } catch (error) {
    $("model").textContent = "Not connected";
    complain(error.message);
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection ended before the reply did.");
    const whole = (rest + value).split("\n\n");
    rest = whole.pop();
    for (const event of whole) {
      if (event === "data: [DONE]") return;
      const data = JSON.parse(event.slice("data: ".length));
      if (data.error) throw new Error(data.error.message);
      yield data;
    }
  }
}

function addTurn(role, content) {
  const turn = document.createElement("div");
  const [text, note] = ["p", "small"].map((tag) => turn.appendChild(document.createElement(tag)));
  turn.className = `turn ${role}`;
  text.textContent = content;
  $("turns").append(turn);
  turn.scrollIntoView();
  return { turn, text, note };
}

const figure = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });

// The rate leaves out the first event, whose time is that of reading the prompt.
class Meter {
  constructor() {
    Object.assign(this, { start: performance.now(), first: null, last: null, early: 0, tokens: 0 });
    for (const id of ["rate", "first", "count"]) $(id).textContent = "–";
  }

  add(tokens) {
    this.last = performance.now();
    this.tokens += tokens;
    if (this.first === null) [this.first, this.early] = [this.last, tokens];
  }

  show() {
    if (this.first === null) return;
    const wait = this.first - this.start, span = this.last - this.first;
    $("first").textContent = wait < 1000 ? `${figure(wait)} ms` : `${figure(wait / 1000)} s`;
    $("count").textContent = figure(this.tokens);
    if (span > 0) $("rate").textContent = figure(1000 * (this.tokens - this.early) / span);
  }
}

function setRunning(controller) {
  running = controller;
  $("send").hidden = $("clear").disabled = Boolean(controller);
  $("stop").hidden = !controller;
  $("turns").ariaBusy = String(Boolean(controller));
}

async function send(content) {
  const asked = [...messages, { role: "user", content }];
  const system = $("system").value.trim();
  const body = JSON.stringify({
    model: model.id,
    messages: system ? [{ role: "system", content: system }, ...asked] : asked,
    temperature: $("temperature").valueAsNumber,
    max_tokens: $("limit").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
    return_token_ids: true,
  });
  const question = addTurn("user", content), answer = addTurn("assistant", ""), meter = new Meter(), notes = [];
  let reply = "", frame = 0, failed = false;
  // Events come faster than frames.
  const paint = () => {
    const view = $("scroller"), following = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
    frame = 0;
    answer.text.textContent = reply;
    answer.note.textContent = notes.join(" · ");
    meter.show();
    if (following) view.scrollTop = view.scrollHeight;
  };
  complain("");
  setRunning(new AbortController());
  try {
    const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
    for await (const { choices: [choice], usage } of events(response)) {
      if (choice) {
        reply += choice.delta.content;
        meter.add(choice.token_ids.length);
      }
      if (choice?.finish_reason === "length") notes.push("cut off at the limit");
      if (usage) notes.push(`${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`);
      frame ||= requestAnimationFrame(paint);
    }
  } catch (error) {
    failed = error.name !== "AbortError";
    notes.push(failed ? "failed" : "stopped");
    if (failed) complain(error.message);
  }
  paint();
  setRunning(null);
  if (failed && !reply) {
    question.turn.remove();
    answer.turn.remove();
    $("message").value ||= content;
  } else {
    messages = [...asked, { role: "assistant", content: reply }];
  }
  if ($("unlock").hidden) $("message").focus();
}

$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = $("message").value.trim();
  if (!content || !model || running || !$("options").reportValidity()) return;
  $("message").value = "";
  send(content);
});
$("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
});
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  key = $("key").value.trim();
  $("key").value = "";
  connect();
});
$("stop").addEventListener("click", () => running?.abort());
$("clear").addEventListener("click", () => {
  messages = [];
  $("turns").replaceChildren();
  complain("");
  $("message").focus();
});
connect();
