"""The manual's links, and the paths by which it and the code name each other."""

import re
from pathlib import Path

from kogen.models.families import FAMILIES

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md"), ROOT / "tuned/README.md"]
SOURCE_FOLDERS = ("kogen", "templates", "targets", "tests", "tools", "benchmarks", "examples")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def test_every_link_and_anchor_resolves():
    broken = [
        (page.name, file, anchor)
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    linked = {file for file, _ in links(ROOT / "README.md")}
    assert [page for page in (ROOT / "docs").rglob("*.md") if page.resolve() not in linked] == []


def test_the_source_paths_in_the_manual_exist():
    pattern = re.compile(rf"`((?:{'|'.join(SOURCE_FOLDERS)})/[\w./-]*)`")
    named = {path for page in PAGES for path in pattern.findall(prose(page))}
    assert named and [path for path in named if not (ROOT / path).exists()] == []


def test_the_table_of_families_has_each_with_its_file_and_length():
    rows = re.findall(
        r"(?m)^\| (`.*`) \| \[.*\]\(../../(.*\.py)\) \| (\d+) \|", prose(ROOT / "docs/reference/families.md")
    )
    listed = {name: (ROOT / file, int(lines)) for names, file, lines in rows for name in re.findall(r"\w+", names)}
    files = {name: Path(forward.__code__.co_filename) for name, forward in FAMILIES.items()}
    assert listed == {name: (file, len(file.read_text().splitlines())) for name, file in files.items()}


def test_the_pages_that_the_source_names_exist():
    files = [ROOT / "Makefile", ROOT / "kogen.yaml", ROOT / "pyproject.toml"]
    for folder in (*SOURCE_FOLDERS, "generated"):
        files += [file for file in (ROOT / folder).rglob("*") if file.suffix in {".py", ".j2", ".yaml", ".cu", ".hip"}]
    named = {(file.name, path) for file in files for path in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text())}
    assert named and [(name, path) for name, path in named if not (ROOT / path).exists()] == []
