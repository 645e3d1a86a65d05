"""Which sections and definitions differ between two kernels' sources."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from kogen.review.changes import Change, Edit, FieldChange, Kind, count
from kogen.review.task_changes import line_changes

Section = dict[str, list[str]]
_COMMENTS, _CONSTANTS = "comments", "constants"
_NAMES = (
    r"#define (\w+)",
    r"KERNEL\((\w+)",
    r"(?:struct|union|enum class|enum|class|namespace|using) (?:alignas\(.*?\) )?(\w+)",
    r"static_assert\(sizeof\((\w+)",
    r"[^=(]*?(operator\S+?|\w+)(?:\[\w*\] =| =|\()",
)
# Numbers that only say where something lies: weights, exchanges, traces and KV pages.
_OFFSETS = re.compile(r"(/\*(?:base|offset|id|kOffset|kWindowOffset)=\*/|_TRACE = )\d+")


def source_changes(before: str, after: str) -> Iterator[Change]:
    old, new = _sections(before), _sections(after)
    shifted = 0
    for title in {**new, **old}:
        if title in old and title in new:
            edits = {
                name: _edit(old[title].get(name, []), new[title].get(name, [])) for name in old[title] | new[title]
            }
            shifted += sum(offsets for _, _, offsets in edits.values())
            if counts := {name: (added, removed) for name, (added, removed, _) in edits.items() if added or removed}:
                yield _section_change(title, old[title], new[title], counts)
        else:
            kind: Kind = "added" if title in new else "removed"
            size = sum(map(len, (new if title in new else old)[title].values()))
            lines = FieldChange("lines", None, size) if title in new else FieldChange("lines", size, None)
            yield Change("source", kind, title, f"{kind}, {count(size, 'line')}", (lines,))
    if shifted:
        yield Change("source", "moved", "offsets", f"{count(shifted, 'line')} with nothing changed but an offset")


def _section_change(title: str, before: Section, after: Section, counts: dict[str, tuple[int, int]]) -> Change:
    phrases = []
    for name, (added, removed) in counts.items():
        old, new = before.get(name), after.get(name)
        label = name if old and new else f"{'new' if new else 'removed'} {name}"
        if name == _CONSTANTS:
            values = [dict(re.findall(r"(\w+) = ([^,;]*)", "\n".join(lines or []))) for lines in (old, new)]
            label = " ".join(key for key in values[0] | values[1] if values[0].get(key) != values[1].get(key)) or label
        phrases.append(f"{label} +{added} -{removed}")
    edits = tuple(Edit(name, *lines) for name, lines in counts.items())
    total = f"+{sum(edit.added for edit in edits)} -{sum(edit.removed for edit in edits)} lines"
    return Change("source", "changed", title, f"{total} ({'; '.join(phrases)})", edits=edits)


def _edit(before: Sequence[str], after: Sequence[str]) -> tuple[int, int, int]:
    """Lines added, lines removed, and lines in which only an offset differs."""
    if before == after:
        return 0, 0, 0
    real = line_changes(*([_OFFSETS.sub(r"\1", line) for line in side] for side in (before, after)))
    added = sum(line.startswith("+") for line in real)
    written = sum(line.startswith("+") for line in line_changes(before, after))
    return added, len(real) - added, max(written - added, 0)


def _sections(source: str) -> dict[str, Section]:
    """Lines by section and by top-level definition. A comment belongs to the definition directly below it."""
    section: Section = {}
    sections = {"banner and types": section}
    comments: list[str] = []
    name, inside = _COMMENTS, False
    for line in [*source.split("\n"), ""]:
        if header := re.fullmatch(r"// ---- ([^:]+?)(:.*)? ----", line):
            section.setdefault(_COMMENTS, []).extend(comments)
            section, comments, inside = sections.setdefault(header[1], {}), [line], False
        elif not line.strip():
            if comments:
                section.setdefault(_COMMENTS, []).extend(comments)
            comments = []
        elif line.startswith("//") or re.fullmatch(r"template <.*>", line):
            comments.append(line)
        else:
            if not (inside or line[0] in " \t}#") or (line.startswith("#define") and not inside):
                name = _name(line)
                inside = line.endswith("{") and not line.startswith("namespace")
            inside = inside and not line.startswith("}")
            section.setdefault(name, []).extend([*comments, line])
            comments = []
    return sections


def _name(line: str) -> str:
    if line.startswith("constexpr") and "(" not in line.partition("=")[0]:
        return _CONSTANTS
    declaration = re.sub(r"^template <.*?> |__attribute__\(\(.*?\)\) ", "", line[:400])
    return next((found[1] for pattern in _NAMES if (found := re.match(pattern, declaration))), "other lines")
