// What the tab keeps across a reload. sessionStorage ends with the tab, and no other tab reads it.

const STATE = "kogen-playground", CACHE_KEY = "kogen-playground-cache-key";

// The browser may have storage switched off, or full.
function attempt(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

export const load = () => attempt(() => JSON.parse(sessionStorage.getItem(STATE))) ?? {};

// Returns whether it is stored.
export const save = (state) => attempt(() => sessionStorage.setItem(STATE, JSON.stringify(state))) !== null;

const random = () => Array.from(crypto.getRandomValues(new Uint8Array(16)), (n) => n.toString(16).padStart(2, "0")).join("");

// The server reuses a prefix only among requests with the same key. A duplicated tab gets a copy of the storage, so the
// key is there only while the page is being reloaded.
export const cacheKey = attempt(() => sessionStorage.getItem(CACHE_KEY)) ?? random();
addEventListener("pageshow", () => attempt(() => sessionStorage.removeItem(CACHE_KEY)));
addEventListener("pagehide", () => attempt(() => sessionStorage.setItem(CACHE_KEY, cacheKey)));
