// Markdown within a line. Text enters the page only as text nodes, so HTML stays as it was written.

export function element(tag, children = [], properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

// Spans are bounded, so that a reply full of marks that never close is still read in linear time.
const CODE = /(?<!`)(?<ticks>`{1,3})(?<code>[^`\n][^\n]{0,999}?)(?<!`)\k<ticks>(?!`)/u;
const SPANS = [
  CODE,
  // Other backslashes stay, since models write LaTeX and Windows paths.
  /\\(?<escaped>[*`|])/u,
  /!?\[(?<label>[^\[\]\n]{1,300})\]\((?<target>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]{0,99}\)){1,999})\)/u,
  /(?<address>https?:\/\/[^\s<>()"`*]{0,999}[^\s<>()"`*.,;:!?'\]])/u,
  // A mark inside a word is none, as in 2*3*4 and snake_case, and __init__ is a name.
  /(?<![\w*])(?<stars>\*{1,3})(?<stressed>[^\s*](?:[^\n]{0,999}?[^\s*\\])??)\k<stars>(?![\w*])/u,
  /(?<![\p{L}\p{N}_])_(?<leaning>[^\s_](?:[^\n_]{0,999}[^\s_])?)_(?![\p{L}\p{N}_])/u,
  /~~(?<struck>[^\s~][^\n~]{0,999})~~/u,
];
const ANY_SPAN = new RegExp(SPANS.map((span) => span.source).join("|"), "gu"), ONLY_CODE = new RegExp(CODE, "gu");

// An image is a link too: loading it would tell its host whatever a model was tricked into putting in the address.
const link = (href, children) => element("a", children, { href, title: href, target: "_blank", rel: "noopener noreferrer" });

function span({ code, escaped, label, target, address, stars, stressed, leaning, struck }) {
  if (code) return element("code", [code]);
  if (target) return link(target, spans(label, ONLY_CODE));
  if (address) return link(address, [address]);
  if (leaning) return element("em", inline(leaning));
  if (struck) return element("del", inline(struck));
  if (!stars) return escaped;
  const inner = element(stars === "*" ? "em" : "strong", inline(stressed));
  return stars === "***" ? element("em", [inner]) : inner;
}

function spans(text, pattern) {
  const nodes = [];
  let end = 0;
  for (const found of text.matchAll(pattern)) {
    nodes.push(text.slice(end, found.index), span(found.groups));
    end = found.index + found[0].length;
  }
  return [...nodes, text.slice(end)];
}

export const inline = (text) => spans(text, ANY_SPAN);
export const inlineCode = (text) => spans(text, ONLY_CODE);
