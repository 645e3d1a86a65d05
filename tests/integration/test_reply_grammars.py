"""A reply's grammar allows what each family writes, and all that it allows is read as valid calls or a valid answer."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, ConfigDict, Field
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kogen.text.deltas import Parts, ToolCall
from kogen.text.formats import CALL_SYNTAXES, HARMONY, HARMONY_ANALYSIS, HARMONY_FINAL, HERMES, THINK, ReplyFormat
from kogen.text.lark import reply_lark
from kogen.text.parsing.reader import TextReader

CONTROL = r'<\|[\w"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[[A-Z_]+\]|</?(?:think|tool_call|arg_\w+)>'
SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Place(Strict):
    floor: int = Field(ge=0, le=99)


class Book(Strict):
    code: str = Field(pattern=r"^[0-9]/[0-9]$")
    name: str = Field("", min_length=1, max_length=3)
    note: str | None = None
    place: Place | None = None
    size: bool


class Answer(Strict):
    name: bool


MODELS = {"book": Book, "book_all": Strict}
SCHEMAS = {name: model.model_json_schema() for name, model in MODELS.items()}
CALLS = [ToolCall("book", {"code": "1/2", "note": 'a "b"\n<c>', "place": {"floor": 3}, "size": True})]
CALLS += [ToolCall("book_all", {})]


def json_rule(schema):
    return f"%json {json.dumps({**schema, 'x-guidance': SPACING})}"


class Model:
    """Its tokens are bytes and, if it has `control` tokens, those of its family."""

    def __init__(self, syntax, control, plain=()):
        self.syntax, self.tags = syntax, HARMONY_ANALYSIS if syntax is HARMONY else THINK
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.backend = backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        marks = sorted(set(re.findall(CONTROL, f"{syntax}{self.tags}")) - set(plain)) if control else []
        backend.add_special_tokens(["<end>", *marks])
        self.tokens, self.end = {mark: backend.token_to_id(mark) for mark in marks}, backend.token_to_id("<end>")
        self.guide = LLTokenizer(backend.to_str(), eos_token=self.end)

    def matcher(self, start, answer=None, schemas=SCHEMAS, **options):
        tools = [{"function": {"name": name, "parameters": schema}} for name, schema in schemas.items()]
        self.form = ReplyFormat(start, self.tags, self.syntax, tools)
        source = reply_lark(self.form, self.tokens, answer, schemas, json_rule, **options)
        matcher = LLMatcher(self.guide, source, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, matcher, text):
        matcher = matcher.deep_copy()
        return matcher.consume_tokens(self.backend.encode(text).ids) and matcher.is_accepting()

    def masks_allow(self, matcher, text):
        """As `allows`, but by the mask before each token, which may fail where taking the token does not."""
        matcher = matcher.deep_copy()
        for token in [*self.backend.encode(text).ids, self.end]:
            allowed = matcher.compute_logit_bias()[token]
            assert not matcher.is_error(), matcher.get_error()
            if not (allowed and matcher.consume_token(token)):
                return False
        return True

    def read(self, text):
        return Parts.of(TextReader(self.form).push(text, last=True))

    def walk(self, matcher, rng):
        """A random reply, which now and then writes on towards a mark, so that free text comes to an end."""
        syntax, tokens, planned = self.syntax, [], []
        marks = [self.tags.closing, *syntax.triggers, syntax.quote, syntax.parameters.tail if syntax.parameters else ""]
        for _ in range(10_000):
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            if self.end in allowed and (len(allowed) == 1 or rng.random() < 0.7):
                return self.backend.decode(tokens, skip_special_tokens=False)
            if not planned or planned[0] not in allowed:
                planned = self.backend.encode(rng.choice([*filter(None, marks), '"', "a"])).ids
            token = planned.pop(0) if planned[0] in allowed else rng.choice([one for one in allowed if one != self.end])
            tokens.append(token)
            assert matcher.consume_token(token), matcher.get_error()
        raise AssertionError(self.backend.decode(tokens, skip_special_tokens=False))


KINDS = [(syntax, control) for syntax in CALL_SYNTAXES for control in (True, False) if control or syntax is not HARMONY]


@pytest.fixture(params=KINDS, ids=lambda kind: f"{kind[0].family}-{kind[1]}")
def model(request):
    return Model(*request.param)


def written(syntax, calls):
    if not syntax.quote:
        return syntax.write([vars(call) for call in calls])
    members = [
        [f"{key}:{syntax.quote + v + syntax.quote if isinstance(v, str) else json.dumps(v)}" for key, v in pairs]
        for pairs in (call.arguments.items() for call in calls)
    ]
    return "".join(
        f"<|tool_call>call:{call.name}{{{','.join(own)}}}<tool_call|>" for call, own in zip(calls, members, strict=True)
    )


def test_it_allows_what_the_family_writes_and_nothing_invalid(model):
    syntax, harmony = model.syntax, model.syntax is HARMONY
    calls, final = written(syntax, CALLS[:1] if harmony else CALLS), HARMONY_FINAL if harmony else ""
    thought = f"Hm, {{so}}.{model.tags.closing}" + ("" if harmony else "\n\n")
    said = "" if harmony or syntax.bare else "Let me see.\n"

    free = model.matcher("undecided")
    for reply in (calls, said + calls, model.tags.opening + thought + said + calls, f'{final}{{"a": "<b"}}'):
        assert model.allows(free, reply), reply
    for right, wrong in (("1/2", "12"), ("3", "300"), ("book", "cook"), ("size", "note")):
        assert not model.allows(free, said + calls.replace(f" {right}" if right == "3" else right, f"{wrong}", 1))

    forced = model.matcher("reasoning", required=True, one_call=True)
    assert model.allows(forced, thought + written(syntax, CALLS[1:]))
    assert not model.allows(forced, thought + written(syntax, CALLS)) and not model.allows(forced, f"{thought}{final}A")

    both = model.matcher("reasoning", json_rule(Answer.model_json_schema()))
    assert model.allows(both, thought + calls) and model.allows(both, thought + final + '{"name": true}')
    assert not model.allows(both, thought + final + '{"name": 1}')


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 40), marks=pytest.mark.full)], ids=str)
def test_whatever_it_allows_is_read_as_valid(model, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        answer = json_rule(Answer.model_json_schema()) if seed % 2 else None
        text = model.walk(model.matcher(rng.choice(["undecided", "reasoning"]), answer, required=not answer), rng)
        parts = model.read(text)
        for call in parts.tool_calls:
            MODELS[call.name].model_validate(call.arguments)
        if parts.tool_calls:
            assert not parts.text, text
        else:
            assert answer and Answer.model_validate_json(parts.text), text


UNQUOTED = [syntax for syntax in CALL_SYNTAXES if syntax.family in ("Qwen", "Gemma")]
FLAG = {"type": "boolean"}


@pytest.mark.parametrize("syntax", UNQUOTED, ids=lambda syntax: syntax.family)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (
            {"properties": {"a": {"type": "string", "minLength": 2, "maxLength": 2083}}},
            [{"a": "<b"}, {"a": "<b>bold</b>, and more than a tag"}],
            [{"a": ""}, {"a": "b"}],
        ),
        (
            {"properties": {"a": {"type": "string", "maxLength": 500}}},
            [{"a": ""}, {"a": "b" * 500}],
            [{"a": "b" * 501}],
        ),
        (
            {"allOf": [{"properties": {"a": FLAG}, "required": ["a"]}, {"properties": {"b": FLAG}, "required": ["b"]}]},
            [{"a": True, "b": True}],
            [{"a": True}, {"b": True}],
        ),
        (
            {"properties": {"a": FLAG, "b": FLAG}, "required": ["b"], "anyOf": [{"required": ["a"]}]},
            [{"a": True, "b": True}],
            [{"a": True}],
        ),
        ({"properties": {"a": {"type": "string", "nullable": True}, "b": False}}, [{"a": "x"}], [{"b": "x"}]),
        ({"properties": {"a": {"type": ["string", "null"], "enum": [None]}}}, [{"a": None}], [{"a": "x"}]),
    ],
    ids=["min and max", "max", "allOf", "anyOf", "nullable and false", "enum"],
)
def test_unquoted_arguments_are_held_to_their_schema(syntax, schema, good, bad):
    model = Model(syntax, control=True)
    matcher = model.matcher("answer", schemas={"f": schema}, required=True)
    for arguments in good + bad:
        text = written(syntax, [ToolCall("f", arguments)])
        assert model.masks_allow(matcher, text) == jsonschema.Draft202012Validator(schema).is_valid(arguments), text
        assert model.read(text).tool_calls == [ToolCall("f", arguments)]


def test_a_key_that_cannot_be_bare_is_quoted():
    model = Model(next(syntax for syntax in CALL_SYNTAXES if syntax.quote), control=True)
    schema = {"properties": {"page[size]": {"const": 1}}, "required": ["page[size]"]}
    text = model.walk(model.matcher("answer", schemas={"f": schema}, required=True, one_call=True), random.Random(0))
    assert model.read(text).tool_calls == [ToolCall("f", {"page[size]": 1})]


def test_a_control_token_may_follow_a_tag_of_ordinary_tokens():
    model = Model(HERMES, control=True, plain=["<think>", "</think>"])
    assert model.masks_allow(model.matcher("reasoning", required=True), f"Hm.</think>{written(HERMES, CALLS)}")
