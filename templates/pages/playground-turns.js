// Shows a turn. Whatever the server or the user wrote enters the page as text nodes, never as markup.

import { element } from "./playground-inline.js";
import { markdownBlocks, typedBlocks } from "./playground-markdown.js";

const sourceBlocks = (text) => (text ? [{ source: `\0${text}`, make: () => element("p", [text], { className: "source" }) }] : []);

// Blocks that have not changed stay as they are, so that text can be selected while a reply grows.
class BlocksView {
  #sources = [];
  element = element("div");

  show(blocks) {
    let kept = 0;
    while (kept < blocks.length && blocks[kept].source === this.#sources[kept]) kept++;
    while (this.element.children.length > kept) this.element.lastChild.remove();
    for (const block of blocks.slice(kept)) this.element.append(block.make());
    this.#sources = blocks.map((block) => block.source);
  }
}

// A turn is { role, content, reasoning, note, state }. Its state is "pending", "unsent" or none.
export class TurnView {
  #answer = new BlocksView();
  #reasoning = new BlocksView();
  #summary = element("summary");
  #fold = element("details", [this.#summary, this.#reasoning.element], { className: "reasoning" });
  #note = element("small");
  #showsSource = false;
  #source = element("button", ["Source"], { title: "Show the reply exactly as it was written" });

  // `actions` has a function for the label of each button.
  constructor(turn, actions = {}) {
    this.turn = turn;
    this.element = element("div", [this.#fold, this.#answer.element, this.#note, this.#source]);
    this.#source.addEventListener("click", () => {
      this.#showsSource = !this.#showsSource;
      this.update();
    });
    for (const [label, action] of Object.entries(actions)) {
      this.element.appendChild(element("button", [label])).addEventListener("click", action);
    }
    this.update();
  }

  update() {
    const { role, content, reasoning = "", note, state } = this.turn, answered = Boolean(content.trim());
    const blocksOf = role === "user" ? typedBlocks : this.#showsSource ? sourceBlocks : markdownBlocks;
    this.#answer.show(blocksOf(content));
    this.#reasoning.show(blocksOf(reasoning));

    const working = state === "pending" && !answered;
    this.#fold.hidden = !reasoning;
    this.#fold.open ||= !working && !answered;  // The reasoning is all that there is to see.
    this.#summary.textContent = working ? "Reasoning…" : "Reasoning";
    this.#source.hidden = role === "user" || state === "pending";
    this.#source.ariaPressed = String(this.#showsSource);
    this.element.className = `turn ${role}`;
    this.element.classList.toggle("working", working);
    this.element.classList.toggle("unsent", state === "unsent");
    this.#note.textContent = working ? "Working…" : state === "unsent" ? "not sent" : note ?? "";
  }
}
