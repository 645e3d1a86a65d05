// Markdown's blocks. Whatever is not clearly one of them is a paragraph that keeps its spaces and line breaks.

import { element, inline, inlineCode } from "./playground-inline.js";

const FENCE = /^(\s*)(`{3,}(?!`)|~{3,}(?!~))([^`]*)$/;
const HEADING = /^ {0,3}(#{1,6}) +(\S.*)$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}>(?: |$)/;
const ITEM = /^( {0,3})(?:[-*+]|(\d{1,9})[.)]) {1,4}(?=\S)/;
const COLUMN = /^:?-+:?$/;
const MAX_DEPTH = 8;

const indentation = (line) => line.search(/[^ ]|$/);
const dedented = (line, width) => line.slice(Math.min(width, indentation(line)));

// The first line from `start` on that fails the `test`.
function endOf(lines, start, test) {
  let end = start;
  while (end < lines.length && test(lines[end], end)) end++;
  return end;
}

// Each of these returns the block at `start` as { end, make }, or nothing.

// A fence that is still open, as in a reply on its way, runs to the end.
function listing(lines, start) {
  const [, margin, fence, language] = FENCE.exec(lines[start]) ?? [];
  if (!fence) return null;
  const end = endOf(lines, start + 1, (line) => {
    const [, , closing, rest] = FENCE.exec(line) ?? [];
    return !closing?.startsWith(fence) || rest.trim();
  });
  const make = () => {
    const code = lines.slice(start + 1, end).map((line) => dedented(line, margin.length)).join("\n");
    const made = element("pre", [element("code", [code])]);
    if (language.trim()) made.dataset.language = language.trim();
    return made;
  };
  return { end: end + 1, make };
}

function heading(lines, start) {
  const [, marks, text] = HEADING.exec(lines[start]) ?? [];
  return marks && { end: start + 1, make: () => element(`h${Math.min(marks.length + 1, 6)}`, inline(text)) };
}

const rule = (lines, start) => RULE.test(lines[start]) && { end: start + 1, make: () => element("hr") };

function quote(lines, start, depth) {
  const end = endOf(lines, start, (line) => QUOTE.test(line));
  const inner = () => lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return end > start && { end, make: () => element("blockquote", nested(inner(), depth)) };
}

// Each item keeps the number that it was given.
function list(lines, start, depth) {
  const items = [], numbered = Boolean(ITEM.exec(lines[start])?.[2]);
  let end = start;
  for (let item; (item = ITEM.exec(lines[end] ?? "")) && Boolean(item[2]) === numbered && !RULE.test(lines[end]);) {
    const [marker, margin, number] = item, first = end;
    end = endOf(lines, end + 1, (line) => !line.trim() || indentation(line) >= margin.length + 2);
    const rest = lines.slice(first + 1, end).map((line) => dedented(line, marker.length));
    items.push({ lines: [lines[first].slice(marker.length), ...rest], properties: numbered ? { value: number } : {} });
  }
  const makeItem = (item) => element("li", nested(item.lines, depth), item.properties);
  return end > start && { end, make: () => element(numbered ? "ol" : "ul", items.map(makeItem)) };
}

const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());

// A row keeps any cells beyond the header's.
function table(lines, start) {
  const isRow = (line) => line?.includes("|");
  if (!isRow(lines[start]) || !isRow(lines[start + 1])) return null;
  const columns = cells(lines[start + 1]);
  if (!columns.every((column) => COLUMN.test(column))) return null;
  const side = (column = "") => (!column.endsWith(":") ? "" : column.startsWith(":") ? "center" : "right");
  const row = (line, tag) => element("tr", cells(line).map((cell, index) => (
    element(tag, inline(cell.replaceAll("\\|", "|")), { className: side(columns[index]) }))));
  const end = endOf(lines, start + 2, isRow), body = () => lines.slice(start + 2, end).map((line) => row(line, "td"));
  return { end, make: () => element("table", [row(lines[start], "th"), ...body()]) };
}

const MARKDOWN = { kinds: [listing, heading, rule, quote, list, table], spans: inline, endsAtBlank: true };
const TYPED = { kinds: [listing], spans: inlineCode, endsAtBlank: false };

function split(lines, { kinds, spans, endsAtBlank }, depth) {
  const find = (start) => kinds.reduce((found, kind) => found || kind(lines, start, depth), null);
  const paragraph = (start) => {
    const end = endOf(lines, start + 1, (line, index) => (line.trim() ? !find(index) : !endsAtBlank));
    return { end, make: () => element("p", spans(lines.slice(start, end).join("\n"))) };
  };
  const blocks = [], blank = (line) => !line.trim();
  for (let start = endOf(lines, 0, blank); start < lines.length;) {
    const { end, make } = find(start) || paragraph(start);
    blocks.push({ source: lines.slice(start, end).join("\n"), make });
    start = endOf(lines, end, blank);
  }
  return blocks;
}

const nested = (lines, depth) => split(lines, depth < MAX_DEPTH ? MARKDOWN : TYPED, depth + 1).map(({ make }) => make());

// The blocks of a text, each as { source, make }. Of what a user typed, only code is set apart.
export const markdownBlocks = (text) => split(text.split(/\r?\n/), MARKDOWN, 0);
export const typedBlocks = (text) => split(text.split("\n"), TYPED, 0);
