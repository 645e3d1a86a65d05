// Talks to the server.

// The API key is only ever here: a reload, leaving the page or the server's refusal drops it.
let key = "";
addEventListener("pagehide", () => { key = ""; });

export function setKey(given) {
  key = given;
}

// `code` is the server's, or "down" or "locked".
export class Failure extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

const down = () => new Failure(
  "The server does not answer. Check that `kogen serve` is running; this page reconnects by itself.", "down");

function lost(error) {
  throw error.name === "AbortError" ? error : down();
}

async function call(path, options = {}) {
  const sent = key;
  const headers = { "Content-Type": "application/json", ...(sent && { Authorization: `Bearer ${sent}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(lost);
  if (response.ok) return response;
  if (response.status === 401) {
    if (key === sent) key = "";
    throw new Failure(sent ? "That key is wrong." : "", "locked");
  }
  const error = (await response.json().catch(() => null))?.error;
  if (error?.message) throw new Failure(error.message, error.code);
  // A proxy answers so for a server that is gone.
  throw response.status >= 502 ? down() : new Failure(`The server answered ${response.status}.`);
}

export async function fetchModel() {
  const response = await call("v1/models", { signal: AbortSignal.timeout(10000) });
  return (await response.json().catch(lost)).data[0];
}

// Yields the events of the reply.
export async function* streamChat(request, signal) {
  const streaming = { stream: true, stream_options: { include_usage: true }, return_token_ids: true };
  const body = JSON.stringify({ ...request, ...streaming });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value, done } = await reader.read().catch(lost);
    if (done) throw down();
    const whole = (rest + value).split("\n\n");
    rest = whole.pop();
    for (const event of whole.filter((text) => text.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const data = JSON.parse(event.slice("data: ".length));
      if (data.error) throw new Failure(data.error.message, data.error.code);
      yield data;
    }
  }
}
