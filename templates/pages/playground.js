// The chat page. What the user has typed is always in a field or in a turn, and both outlast a reload.

import { fetchModel, setKey, streamChat } from "./playground-api.js";
import { Meter } from "./playground-meter.js";
import { cacheKey, load, save } from "./playground-store.js";
import { TurnView } from "./playground-turns.js";

const $ = (id) => document.getElementById(id);
const FIELDS = ["message", "system", "temperature", "limit"];
const RECONNECT_MS = 1500;

let turns = [];  // An unsent one is shown, but is no part of the history.
let cleared = [];  // The chat before "New chat", until the next message.
let model = null;
let running = null;  // The AbortController of the reply in progress.
let reconnecting = 0;

const hasText = (turn) => Boolean(turn.content.trim() || turn.reasoning);
const history = () => turns.filter((turn) => turn.state !== "unsent");

// ---- The page ----

function remember() {
  const fields = Object.fromEntries(FIELDS.map((id) => [id, $(id).value]));
  $("unsaved").hidden = save({ turns, cleared, fields });
}

function complain(text, offerNewChat = false) {
  if ($("problem").textContent !== text) $("problem").textContent = text;  // A screen reader reads every change.
  $("notice").hidden = !text;
  $("restart").hidden = !offerNewChat;
}

function showButtons() {
  // Stop appears beside Send and not in its place, where the second click of a double click would land on it.
  $("send").disabled = Boolean(running) || !$("unlock").hidden;
  $("stop").hidden = !running;
  $("clear").disabled = Boolean(running);
  $("undo").hidden = !cleared.length;
  $("turns").ariaBusy = String(Boolean(running));
}

// Keeps the end of the conversation in view during `change`, unless the user has scrolled away from it.
function following(change) {
  const view = $("scroller"), atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 40;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

const views = new Map();

// Brings the page and the tab's storage in line with `turns`.
function showTurns() {
  for (const [turn, view] of views) {
    if (turns.includes(turn)) continue;
    view.element.remove();
    views.delete(turn);
  }
  turns.forEach((turn, index) => {
    if (!views.has(turn)) {
      const actions = turn.state === "unsent" ? { "Send again": () => resend(turn), Edit: () => edit(turn) } : {};
      views.set(turn, new TurnView(turn, actions));
      $("turns").insertBefore(views.get(turn).element, $("turns").children[index] ?? null);
    }
  });
  showButtons();
  remember();
}

function focusUnlessTyping(id) {
  const active = document.activeElement;
  if (!$("options").contains(active) && !(active === $("message") && active.value)) $(id).focus();
}

// ---- The connection ----

async function findModel() {
  model = await fetchModel();
  $("model").textContent = `${model.id} on ${model.device}`;
}

async function connect() {
  try {
    await findModel();
    if (!$("unlock").hidden) focusUnlessTyping("message");
    $("unlock").hidden = true;
    complain("");
  } catch (error) {
    $("model").textContent = "Not connected";
    report(error);
  }
  showButtons();
}

function report(error) {
  if (error.code === "context_length_exceeded" && history().length) {
    complain("This chat and your message leave no room for a reply. A new chat keeps your message.", true);
    return;
  }
  complain(error.message);
  if (error.code === "locked") {
    $("unlock").hidden = false;
    focusUnlessTyping("key");
  } else if (error.code === "down" || error.code === "shutting_down") {
    $("model").textContent = "Not connected";
    model = null;
    clearTimeout(reconnecting);
    reconnecting = setTimeout(connect, RECONNECT_MS);
  }
}

// The server may have been restarted with another model.
async function* chat(request, signal) {
  clearTimeout(reconnecting);
  if (!model) await findModel();
  try {
    yield* streamChat({ model: model.id, ...request }, signal);
  } catch (error) {
    if (error.code !== "model_not_found") throw error;
    await findModel();
    yield* streamChat({ model: model.id, ...request }, signal);
  }
}

// ---- The conversation ----

// A setting that is left empty is left out, so that the checkpoint's own applies.
function buildRequest() {
  const messages = history().map(({ role, content, reasoning }) => (
    { role, content, ...(reasoning && { reasoning_content: reasoning }) }));
  if ($("system").value.trim()) messages.unshift({ role: "system", content: $("system").value });
  const request = { messages, prompt_cache_key: cacheKey };
  if ($("temperature").value) request.temperature = $("temperature").valueAsNumber;
  if ($("limit").value) request.max_tokens = $("limit").valueAsNumber;
  return request;
}

// Ends the pending reply. Without any text it makes no turn, and the question goes back to the message box. If the
// next message is there already, the question stays in view as unsent.
function settle(answer) {
  delete answer.state;
  if (hasText(answer)) return;
  const [{ content }] = turns.splice(turns.indexOf(answer) - 1, 2);
  if ($("message").value) turns.push({ role: "user", content, state: "unsent" });
  else $("message").value = content;
}

async function send(content) {
  turns.push({ role: "user", content });
  const request = buildRequest(), answer = { role: "assistant", content: "", reasoning: "", state: "pending" };
  turns.push(answer);
  cleared = [];
  running = new AbortController();
  complain("");
  showTurns();
  $("scroller").scrollTop = $("scroller").scrollHeight;

  const view = views.get(answer), meter = new Meter(), notes = [];
  let frame = 0, cutOff = false, full = false, failure = null;
  const paint = () => {  // Events come faster than frames.
    frame = 0;
    view.update();
    meter.show();
  };
  try {
    for await (const { choices: [choice], usage } of chat(request, running.signal)) {
      if (choice) {
        answer.content += choice.delta.content ?? "";
        answer.reasoning += choice.delta.reasoning_content ?? "";
        meter.add(choice.token_ids.length);
        cutOff = choice.finish_reason === "length";
      }
      if (usage) {
        full = cutOff && (usage.completion_tokens !== request.max_tokens || usage.total_tokens >= model?.max_model_len);
        if (cutOff) notes.push(full ? "the context is full" : "cut off at Max tokens");
        notes.push(`${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`);
      }
      frame ||= requestAnimationFrame(() => following(paint));
    }
    if (!hasText(answer)) failure = new Error("The model's reply was empty.");
    else if (!answer.content.trim()) notes.unshift("no answer followed the reasoning");
  } catch (error) {
    if (error.name !== "AbortError") failure = error;
    notes.push(failure ? "failed" : "stopped");
  }
  following(() => {
    if (document.activeElement === $("stop")) $("message").focus();
    running = null;
    answer.note = notes.join(" · ");
    settle(answer);
    if (full) complain("This chat has filled the model's context.", true);
    else if (failure) report(failure);
    paint();
    showTurns();
  });
}

function readyToSend() {
  if ($("send").disabled) return false;
  if (!$("options").checkValidity()) $("settings").open = true;
  return $("options").reportValidity();
}

function resend(unsent) {
  if (!readyToSend()) return;
  turns = turns.filter((turn) => turn !== unsent);
  send(unsent.content);
}

function edit(unsent) {
  turns = turns.filter((turn) => turn !== unsent);
  $("message").value = [unsent.content, $("message").value].filter(Boolean).join("\n\n");
  $("message").focus();
  showTurns();
}

function newChat() {
  if (history().length) cleared = history();
  turns = turns.filter((turn) => turn.state === "unsent");
  if (model) complain("");
  showTurns();
  $("message").focus();
}

// ---- Events ----

$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = $("message").value;
  if (!content.trim() || !readyToSend()) return;
  $("message").value = "";
  $("message").focus();
  send(content);
});
$("message").addEventListener("keydown", (event) => {
  // Safari ends a composition before the Enter that confirms it, which it gives the code 229.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  $("ask").requestSubmit();
});
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey($("key").value.trim());
  $("key").value = "";
  connect();
});
$("options").addEventListener("submit", (event) => event.preventDefault());
$("stop").addEventListener("click", () => running?.abort());
$("clear").addEventListener("click", newChat);
$("restart").addEventListener("click", newChat);
$("undo").addEventListener("click", () => {
  [turns, cleared] = [[...cleared, ...turns], []];
  showTurns();
});
for (const id of FIELDS) $(id).addEventListener("input", remember);
// A phone may discard a hidden tab without a pagehide.
addEventListener("pagehide", remember);
document.addEventListener("visibilitychange", remember);

// An on-screen keyboard may make the window small while a setting is being typed.
const small = matchMedia("(max-width: 600px), (max-height: 500px)");
const fold = () => { $("settings").open = !small.matches || $("options").contains(document.activeElement); };
small.addEventListener("change", fold);
fold();

const saved = load();
[turns, cleared] = [saved.turns ?? [], saved.cleared ?? []];
for (const id of FIELDS) $(id).value ||= saved.fields?.[id] ?? "";
for (const answer of turns.filter((turn) => turn.state === "pending")) {
  answer.note = "interrupted by a reload";
  settle(answer);
}
showTurns();
$("scroller").scrollTop = $("scroller").scrollHeight;
connect();
