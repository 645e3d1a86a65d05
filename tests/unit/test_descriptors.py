"""The bundled descriptors, and the message for each way to spoil one."""

import re

import pytest

import kogen
from kogen.resources import TARGETS
from kogen.target.loading import load_target, optional_latency_ns

NAMES = sorted(path.stem for path in TARGETS.glob("*.yaml"))
BITS = "chiplets.iod_address_bits"


def text_of(name):
    return (TARGETS / f"{name}.yaml").read_text()


def refusal(tmp_path, text):
    (tmp_path / "card.yaml").write_text(text)
    with pytest.raises(kogen.TargetError) as caught:
        load_target(tmp_path / "card.yaml")
    return str(caught.value).removeprefix(f"{tmp_path}/")


@pytest.mark.parametrize("name", NAMES)
def test_every_figure_has_a_source_that_the_heading_explains(name):
    heading, body = text_of(name).split("format: 1\n")
    figures = re.findall(r"(?m)^  \w+: \d.*", body)
    assert len(figures) > 15 and load_target(name).name == name
    for figure in figures:
        assert (source := re.search(r"# (\[\w+\])", figure)) and source[1] in heading, figure


@pytest.mark.parametrize("wrong", ["-1", "0", ".nan", "'7 GB'", "{}", "[[]]", "2024-01-02"])
@pytest.mark.parametrize("name", ["h200", "mi300x"])
def test_a_wrong_value_of_any_key_is_reported_on_its_line(tmp_path, name, wrong):
    lines, section = text_of(name).splitlines(), None
    for index, line in enumerate(lines):
        if match := re.match(r"( *)(\w+):( [^ #])?", line):
            indent, key, has_value = match.groups()
            section = section if indent else key
            if has_value:
                message = refusal(tmp_path, "\n".join([*lines[:index], f"{indent}{key}: {wrong}", *lines[index + 1 :]]))
                assert message.startswith(f"card.yaml:{index + 1}: {f'{section}.' if indent else ''}{key}"), message


@pytest.mark.parametrize(
    ("name", "old", "new", "blamed", "message"),
    [
        ("a100", "[direct]", "[bulk]", "streams", r"streams: bulk needs sm_90a; for sm_80, write \[direct\]"),
        ("mi300x", "[direct]", "[direct, bulk]", "streams", "streams: bulk needs sm_90a"),
        ("mi300x", "[direct]", "[]", "streams", "streams: .* at least 1 item"),
        ("mi300x", "[direct]", "direct", "streams", "streams: expected a list in brackets, not 'direct'"),
        ("h200", "[bulk, direct]", "[bulk, dirct]", "streams", "streams.1: input should be 'bulk' or 'direct'"),
        ("a100", "name: a100", "name: my card", "name", "name: it names folders, so it is one word"),
        ("a100", "e: sm_80", "e: sm_75", "architecture", "architecture: for nvidia it is sm_80 or later"),
        ("mi300x", "e: gfx942", "e: gfx90a", "architecture", "architecture: for amd it is gfx942"),
        ("mi300x", "lanes: 64", "lanes: 32", "lanes", "compute.lanes: gfx942 has 64 lanes, not 32"),
        ("mi300x", "timer_mhz: 100", "timer_mhz: 1e8", "timer_mhz", "compute.timer_mhz: .* less than or equal"),
        ("mi300x", "sms: 304", "sms: 4", "xcds", "chiplets.xcds: 8 xcds cannot share 4 sms"),
        ("mi300x", "xcds: 8", "xcds: 17", "xcds", "chiplets.xcds: .* less than or equal to 16"),
        ("mi300x", "xcds: 8", "xcd: 8", "xcd", "chiplets.xcd: unknown .* did you mean xcds"),
        ("mi300x", "xcds: 8", "", "chiplets", "chiplets.xcds: this key is missing"),
        ("mi300x", "iods: 4", "iods: 3", "iods", "chiplets.iods: it must be a power of two, not 3"),
        ("mi300x", "iods: 4", "iods: 8", "iods", "chiplets.iods: 8 iods need 3 lists in iod_address_bits"),
        ("mi300x", "2097152", "2000000", "page_bytes", "chiplets.page_bytes: it must be a power of two"),
        ("mi300x", "2097152", "4096", "iod_address_bits", f"{BITS}: each IOD needs a piece"),
        ("mi300x", "[12, 20,", "[12, 12,", "iod_address_bits", f"{BITS}: a list repeats a bit"),
        ("mi300x", "[13, 21,", "[15, 21,", "iod_address_bits", f"{BITS}: .* must be consecutive"),
        ("mi300x", "[13, 21,", "[13, 64,", r"- \[13", f"{BITS}.1.1: .* less than 64"),
        ("mi300x", "memory: false", "memory: 0", "holds_shared_memory", "l1.holds_shared_memory: .* boolean"),
        ("a100", "bytes: 196608", "bytes: 192", "bytes", "l1.bytes: 192 bytes cannot hold .* 166912"),
        ("mi300x", "shared_by: xcd", "shared_by: cu", "shared_by", "l2.shared_by: .* 'device', 'iod' or 'xcd'"),
        ("a100", "partitions: 2", "shared_by: xcd", "shared_by", "l2.shared_by: xcd needs a chiplets section"),
        ("a100", "1.88e12", "3e12", "read_bytes_per_s", "memory.read_bytes_per_s: it is above peak_bytes_per_s"),
    ],
)
def test_keys_that_disagree_name_file_line_and_key(tmp_path, name, old, new, blamed, message):
    assert text_of(name).count(old) == 1
    text = text_of(name).replace(old, new)
    line = text.count("\n", 0, re.search(rf"(?m)^ *{blamed}[:,]", text).start()) + 1
    assert re.match(f"card.yaml:{line}: {message}", refusal(tmp_path, text))


@pytest.mark.parametrize(
    ("pattern", "retyped"),
    [
        (r"(?<=: )(amd|gfx942|xcd|xgmi|mesh|\[direct\])", lambda match: match[0].upper()),
        (r"(?<=: )\d+(?=\s)", r'"\g<0>"'),
        (" ", "\xa0"),
    ],
    ids=["capitals", "quoted numbers", "no-break spaces"],
)
def test_a_descriptor_typed_another_way_is_the_same(tmp_path, pattern, retyped):
    text, count = re.subn(pattern, retyped, text_of("mi300x"))
    (tmp_path / "card.yaml").write_text(text, encoding="utf-8")
    assert count >= 6 and load_target(tmp_path / "card.yaml") == load_target("mi300x")


def test_chiplets_on_an_nvidia_card_are_refused(tmp_path):
    chiplets = re.search(r"(?s)chiplets:.*?\n\n", text_of("mi300x"))[0]
    assert refusal(tmp_path, chiplets + text_of("h200")).startswith("card.yaml:1: chiplets: only AMD cards")


def test_a_missing_section_is_named(tmp_path):
    text = re.sub(r"(?s)\nl1:.*?\n\n", "\n", text_of("h200"))
    assert refusal(tmp_path, text) == "card.yaml: l1: this key is missing"


def test_an_optional_latency_is_the_default_targets_unless_given(tmp_path):
    (path := tmp_path / "card.yaml").write_text(
        text_of("a100").replace("\nlatency:\n", "\nlatency:\n  relaunch_ns: 5\n")
    )
    assert optional_latency_ns(load_target(path), "relaunch_ns") == 5
    assert optional_latency_ns(load_target("a100"), "relaunch_ns") == load_target("h200").latency.relaunch_ns
