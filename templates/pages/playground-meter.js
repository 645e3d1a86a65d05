// The figures in the header.

const $ = (id) => document.getElementById(id);
const figure = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });

// The rate leaves out the first event, whose time is that of reading the prompt.
export class Meter {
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
