"""An `Isa` is the one home of what differs between architectures."""

import re
from dataclasses import replace

import pytest
from builds import save_config
from distributions import ROOT

import kogen
from kogen.compiler.pipeline import render
from kogen.compiler.spec import BuildSpec
from kogen.resources import TARGETS, TEMPLATES
from kogen.target import isa
from kogen.target.loading import load_target


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        *((name, isa.SM80) for name in ("sm_80", "sm_90", "sm_100", "sm_120")),
        *((name, isa.BLACKWELL) for name in ("sm_100a", "sm_100f", "sm_103a", "sm_120a")),
        ("sm_90a", isa.HOPPER),
        ("sm_130a", isa.SM90A),
        ("gfx942", isa.GFX942),
        ("gfx950", isa.GFX950),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_architecture_gets_the_newest_instruction_set_that_it_has(architecture, expected):
    assert isa.isa_of(architecture) is expected


def test_an_unknown_architecture_is_told_what_there_is():
    with pytest.raises(kogen.TargetError, match=r"no instruction set for 'gfx1100'.* sm_80 or later; .* gfx942"):
        isa.isa_of("gfx1100")


@pytest.mark.parametrize("each", isa.ISAS, ids=lambda each: each.described)
def test_each_place_of_a_fragment_has_one_lane(each):
    parts = each.lanes // isa.FRAGMENT_ROWS
    assert sorted(each.fragment.places()) == [(row, part) for row in range(isa.FRAGMENT_ROWS) for part in range(parts)]


@pytest.mark.parametrize("each", isa.ISAS, ids=lambda each: each.described)
def test_codes_are_packed_for_the_conversion_that_reads_them(each):
    assert bool(each.fragment.e2m1_nibbles) == bool(each.on_card.conversions) == bool(each.simulated.conversions)


def test_a_new_architecture_is_one_more_value(monkeypatch, tmp_path):
    """Its lanes lie in another order, it has one more template, and it gives out registers in larger steps."""
    templates = replace(isa.GFX942.on_card, instructions=(*isa.GFX942.on_card.instructions, "gcn/copies.j2"))
    layout = isa.FragmentLayout(row_bits=(0, 1, 2), part_bits=(3, 4, 5))
    new = replace(isa.GFX942, architectures="gfx1300", fragment=layout, on_card=templates, register_step=24)
    monkeypatch.setattr(isa, "ISAS", [*isa.ISAS, new])
    (tmp_path / "new.yaml").write_text((TARGETS / "mi300x.yaml").read_text().replace("gfx942", "gfx1300"))
    config = save_config(tmp_path / "config.json")
    old, built = (render(BuildSpec(config, load_target(name))) for name in ("mi300x", tmp_path / "new.yaml"))
    for text in ("row_of(int lane) { return (lane & 7); }", "struct Copies {"):
        assert text in built.source and text not in old.source
    assert (old.schedule.grid.registers, built.schedule.grid.registers) == (256, 240)


def test_neither_the_compiler_nor_a_template_asks_for_the_vendor():
    asks = re.compile(r"""(==|!=|startswith\() ?["'](amd|nvidia|cuda|hip|gfx|sm_)|\[\w*\.?vendor\]|lanes [=!]= \d""")
    assert asks.search('{% if prelude == "cuda" %}') and asks.search("_STAGES[target.vendor]")
    packages = [ROOT / "kogen" / name for name in ("ir", "ops", "schedule", "render", "toolchain")]
    files = [*TEMPLATES.rglob("*.j2"), *(file for package in packages for file in package.rglob("*.py"))]
    assert [file.name for file in files if asks.search(file.read_text())] == []
