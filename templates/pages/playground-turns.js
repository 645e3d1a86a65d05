// Shows a turn. Whatever the server or the user wrote enters the page as text nodes, never as markup.

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

// Cuts text at Markdown's code fences. A fence that is still open, as in a reply on its way, runs to the end.
function splitBlocks(text) {
  const blocks = [{ lines: [] }];
  for (const line of text.split("\n")) {
    const block = blocks.at(-1), [, fence, rest] = /^\s*(`{3,}(?!`)|~{3,}(?!~))([^`]*)$/.exec(line) ?? [];
    if (fence && !block.fence) blocks.push({ fence, language: rest.trim(), lines: [] });
    else if (fence?.startsWith(block.fence) && !rest.trim()) blocks.push({ lines: [] });
    else block.lines.push(line);
  }
  return blocks
    .map(({ fence, language, lines }) => ({ code: Boolean(fence), language, text: lines.join("\n") }))
    .filter((block) => block.code || block.text.trim());
}

function blockElement({ code, language, text }) {
  if (!code) {
    const paragraph = element("p");
    text.split(/`([^`\n]+)`/).forEach((part, index) => paragraph.append(index % 2 ? element("code", part) : part));
    return paragraph;
  }
  const listing = element("pre", element("code", text));
  if (language) listing.dataset.language = language;
  return listing;
}

// A turn is { role, content, note, state }. Its state is "pending", "unsent" or none.
export class TurnView {
  #blocks = [];
  #body = element("div");
  #note = element("small");

  // `actions` has a function for the label of each button.
  constructor(turn, actions = {}) {
    this.turn = turn;
    this.element = element("div", this.#body, this.#note);
    for (const [label, action] of Object.entries(actions)) {
      this.element.appendChild(element("button", label)).addEventListener("click", action);
    }
    this.update();
  }

  // Blocks that have not changed stay as they are, so that text can be selected while a reply grows.
  update() {
    const { role, content, note, state } = this.turn, blocks = splitBlocks(content), shown = this.#blocks;
    const same = (a, b) => a && b && a.text === b.text && a.code === b.code && a.language === b.language;
    let kept = 0;
    while (same(blocks[kept], shown[kept])) kept++;
    while (this.#body.children.length > kept) this.#body.lastChild.remove();
    for (const block of blocks.slice(kept)) this.#body.append(blockElement(block));
    this.#blocks = blocks;

    const working = state === "pending" && !blocks.length;
    this.element.className = `turn ${role}`;
    this.element.classList.toggle("working", working);
    this.element.classList.toggle("unsent", state === "unsent");
    this.#note.textContent = working ? "Working…" : state === "unsent" ? "not sent" : note ?? "";
  }
}
