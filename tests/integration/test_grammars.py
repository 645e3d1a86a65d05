"""Constraints as grammars, and the workers that make their masks. The test plays the kernel's part on the board."""

import json
import time
from contextlib import closing, contextmanager
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
import tokenizer_kinds as kinds
from combinations import cases
from grammars import END, PERSON, add_tokenizer, random_schema, token_texts

from kogen.engine.jobs import Job
from kogen.engine.writer import Writer
from kogen.grammar import grammars as compiling
from kogen.grammar.constraints import MOST_CHARACTERS, Constraint, GrammarError, ToolRule
from kogen.grammar.followers import Follower
from kogen.grammar.grammars import Grammars
from kogen.render import mask_board as layout
from kogen.runtime.batch import Made
from kogen.runtime.launcher import Sampling
from kogen.runtime.mask_boards import MaskBoards
from kogen.text.formats import HERMES, ReplyFormat
from kogen.text.tokenizer import Tokenizer

VOCABULARY = 421


class Host:
    def __init__(self, folder, vocabulary=VOCABULARY, end=None):
        self.tokenizer, self.vocabulary = Tokenizer(folder), vocabulary
        self.end, self.texts = (self.tokenizer.special[end], []) if end else (END, token_texts(folder))
        self.grammars = Grammars(self.tokenizer, vocabulary, [self.end])
        self.boards = MaskBoards((), 1, vocabulary)
        self.board = self.boards.words[0]

    def close(self):
        self.grammars.close()
        self.tokenizer.close()

    @contextmanager
    def following(self, *compiled, length=7):
        self.follower, self.length = Follower(self.grammars.compile(*compiled), self.boards, 0, length, []), length
        self.follower.ask(length)
        try:
            yield
        finally:
            self.follower.stop()

    def answer(self, ahead=0):
        """The tokens that are allowed, and those that are forced after the only one."""
        words = self.board[layout.ANSWERS_AT :].reshape(-1, layout.answer_words(self.vocabulary))[ahead]
        while (words & 0xFFFF0000 != layout.tag_of(self.length)).any():
            if error := self.follower.failure():
                raise error
            time.sleep(1e-4)
        halves = words.astype(np.uint16)
        allowed = np.unpackbits(halves[layout.FORCED_WORDS :].view(np.uint8), bitorder="little").nonzero()[0]
        copies = halves[: layout.FORCED_WORDS].reshape(layout.FORCED_COPIES, -1)
        assert (copies == copies[0]).all()
        return allowed.tolist(), [token - 1 for token in copies[0].view(np.uint32) if token]

    def tell(self, tokens, drafts=()):
        for token in tokens:
            self.board[layout.TOKENS_AT + self.length % layout.TOKEN_RING] = token + 1
            self.length += 1
        self.board[layout.DRAFTS_AT :][: len(drafts)] = [draft + 1 for draft in drafts]
        self.board[layout.QUESTION_AT] = self.length << layout.DRAFT_BITS | len(drafts)

    def accepts(self, text, *compiled):
        """Whether a reply can be this text. It takes the longest token that fits, as forced tokens may not."""
        with self.following(*compiled):
            while text:
                fitting = [token for token in self.answer()[0] if token != END and text.startswith(self.texts[token])]
                if not fitting:
                    return False
                token = max(fitting, key=lambda token: len(self.texts[token]))
                text = text.removeprefix(self.texts[token])
                self.tell([token])
            return END in self.answer()[0]

    def babble(self, seed, *compiled, most=150):
        """The tokens of a random reply without its end token, or None if it did not end."""
        draw, tokens = np.random.default_rng(seed), []
        weights = np.array([30.0 if set(text) & set('"]},<') else 1.0 for text in self.texts])
        with self.following(*compiled):
            while len(tokens) < most:
                allowed = self.answer()[0]
                token = int(draw.choice(allowed, p=weights[allowed] / weights[allowed].sum()))
                if token == END:
                    return tokens
                tokens.append(token)
                self.tell([token])
        return None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return add_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def host(folder):
    with closing(Host(folder)) as host:
        yield host


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    age: int | None = None


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


OPEN = {"properties": {"a": {"type": "null"}}, "type": "object"}
MERGED = {"allOf": [OPEN, {"required": ["b"]}]}
KINDS = {
    "object": (Constraint.json_object(), ['{"a": [1, {"b": null}]}', "{}"], ["[]", '{"a": 1', '{"a":  1}']),
    "pydantic": (Constraint.of(schema=Home), ['{"pet": {"kind": "dog", "age": 3}}'], ['{"pet": {"kind": "ox"}}']),
    "listed keys": (Constraint.of(schema=OPEN), ['{"a": null}'], ['{"b": 1}']),
    "asked for": (Constraint.of(schema={**OPEN, "additionalProperties": True}), ['{"b": 1}'], ['{"a": 1}']),
    "merged keys": (Constraint.of(schema=MERGED), ['{"a": null, "b": 1}'], ['{"a": null}']),
    "annotations": (
        Constraint.of(schema='{"type": "array", "uniqueItems": false, "items": {"type": "string", "format": "path"}}'),
        ['["a", "a"]'],
        ["[1]"],
    ),
    "format": (Constraint.of(schema={"type": "string", "format": "date"}), ['"2020-02-28"'], ['"2020-13-01"']),
    "spacing": (Constraint.of(schema={**OPEN, "x-guidance": {"whitespace_flexible": True}}), ['{\n "a":null}'], [""]),
    "anything": (Constraint.of(schema=True), ["1", '"a"'], ["a"]),
    "regex": (Constraint.of(regex=r"^\d+/[a-c]\n?$"), ["12/a", "1/c\n"], ["12/", "a"]),
    "choices": (Constraint.of(choices=["no", "not", 'a"\\/\n']), ["no", "not", 'a"\\/\n'], ["n", "note"]),
    "lark": (Constraint.of(grammar='start: "(" start ")" | "x"'), ["((x))"], ["((x)"]),
    "gbnf": (Constraint.of(grammar='root ::= item ("," item)*\nitem ::= [0-9]+'), ["1,22"], ["1,"]),
}


@pytest.mark.parametrize(("constraint", "good", "bad"), KINDS.values(), ids=KINDS)
def test_what_each_kind_allows(host, constraint, good, bad):
    assert [text for text in good + bad if host.accepts(text, constraint)] == good


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 400), marks=pytest.mark.full)], ids=str)
def test_random_walks_through_the_masks_are_valid_under_the_original_schema(host, seeds):
    replies = {seed: host.babble(seed, Constraint.of(schema=random_schema(seed))) for seed in seeds}
    ended = {seed: json.loads(host.tokenizer.decode(tokens)) for seed, tokens in replies.items() if tokens}
    assert len(ended) > 0.7 * len(seeds)
    for seed, value in ended.items():
        jsonschema.validate(value, random_schema(seed))


@pytest.mark.parametrize(
    ("start", "good"),
    [
        ("answer", ["12"]),
        ("undecided", ["12", "<think>{a}</think>\n\n12"]),
        ("reasoning", ["<think>{a}</think>\n\n12", "a</think>12"]),
    ],
)
def test_the_constraint_starts_after_the_reasoning(host, start, good):
    texts = ["12", "<think>{a}</think>\n\n12", "a</think>12", "<think>a</think>b", "<think>12"]
    compiled = Constraint.of(schema={"type": "integer"}), None, ReplyFormat(start)
    assert [text for text in texts if host.accepts(text, *compiled)] == good


def tools(strict, second=None):
    return [
        {"function": {"name": "f", "parameters": {**OPEN, "required": ["a"]}, "strict": strict}},
        {"function": {"name": "g", "parameters": second or {"not": {}}, "strict": bool(second)}},
    ]


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


F, G = call("f", '{"a": null}'), call("g", '{"x": 1}')
CALLING = ReplyFormat(calls=HERMES)


@pytest.mark.parametrize(
    ("constraint", "rule", "good"),
    [
        (None, ToolRule.of(tools(True)), [F, G, f"{F}\n{G}", f"Hi {F}", "Hi", "12"]),
        (None, ToolRule.of(tools(False), "required"), [F, G, f"{F}\n{G}"]),
        (None, ToolRule.of(tools(False), "required", one_call=True), [F, G]),
        (None, ToolRule.of(tools(False), name="g"), [G]),
        (Constraint.of(regex="[0-9]+"), ToolRule.of(tools(False)), [F, G, f"{F}\n{G}", "12"]),
    ],
    ids=["strict", "required", "one", "named", "or an answer"],
)
def test_what_a_rule_for_tools_allows(host, constraint, rule, good):
    texts = [F, G, f"{F}\n{G}", f"Hi {F}", "Hi", "12", call("f", "{}"), call("h", "{}")]
    assert [text for text in texts if host.accepts(text, constraint, rule, CALLING)] == good


@pytest.mark.parametrize("schema", [None, {"title": "f", "type": "object", "properties": {}, "required": []}])
def test_a_tool_without_parameters_gets_no_arguments(host, schema):
    rule = ToolRule.of([{"name": "f", "parameters": schema}], name="f")
    replies = [f'<tool_call>\n{{"name": "f", "arguments": {given}}}\n</tool_call>' for given in ("{}", '{"a": 1}')]
    assert [host.accepts(reply, None, rule, CALLING) for reply in replies] == [True, False]


def test_tools_need_a_grammar_only_if_they_bind_and_a_strict_one_is_named_if_it_is_refused(host):
    assert host.grammars.compile(None, ToolRule.of(tools(False)), CALLING) is None
    with pytest.raises(GrammarError, match=r"^tools\[1\].parameters: at #/properties/a, not cannot"):
        host.grammars.compile(None, ToolRule.of(tools(True, {"properties": {"a": {"not": {}}}})), CALLING)
    with pytest.raises(GrammarError, match=r"^tool_choice: no tool is named 'h'"):
        ToolRule.of(tools(True), name="h")


def test_each_draft_gets_a_mask_until_one_is_forbidden_and_forced_tokens_come_with_the_last(host):
    a, b, c, x, y, z = map(host.texts.index, "JKQXYZ")
    with host.following(Constraint.of(regex="[JK]{2}[KQ]XYZ")):
        assert host.answer() == (sorted([a, b]), [])
        host.tell([a], drafts=[b, c, a, a])
        answers = [host.answer(ahead) for ahead in range(5)]
        assert answers == [(sorted([a, b]), []), (sorted([b, c]), []), ([x], [y, z]), ([], []), ([], [])]
        host.tell([a])  # The drafts were wrong.
        assert host.answer() == (sorted([b, c]), [])


def test_the_answer_after_a_draft_is_gone_before_its_tag_comes_again(host):
    a = host.texts.index("J")
    with host.following(Constraint.of(regex="J*"), length=layout.TAGS // 4 - 2):
        host.answer()
        host.tell([a], drafts=[a])
        host.answer(1)
        host.tell([a])
        host.answer()
        assert not host.board[layout.ANSWERS_AT + layout.answer_words(VOCABULARY) :].any()


@pytest.mark.parametrize(
    "kind",
    cases(
        [kinds.normalising, kinds.sentence_piece, kinds.prepending, kinds.vocab_and_merges],
        quick=[kinds.sentence_piece],
    ),
)
def test_a_forced_text_comes_out_as_it_went_in_whatever_the_tokenizer_would_make_of_it(tmp_path, kind):
    kinds.save_tokenizer(tmp_path, kind)
    with closing(Host(tmp_path, 1000, end="<|im_end|>")) as host:
        for text in ("the user", "e\u0301 \ufb01 東", " a  b", "x<think> <table> zebra", "😀\n"):
            constraint, prompt = Constraint.of(choices=[text]), host.tokenizer.encode("assistant:")
            job = Job(prompt, 100, Sampling(), [host.end], grammar=host.grammars.compile(constraint))
            writer = Writer(job, host.tokenizer, (), ReplyFormat())
            with host.following(constraint):
                while job.live:
                    job.extend([Made(host.answer()[0][0])])
                    host.tell(job.tokens[-1:])
            assert "".join(writer.pieces()) == text


def test_tokens_that_the_model_lacks_are_never_allowed(folder):
    with closing(Host(folder, vocabulary=100)) as host:
        with host.following(Constraint.of(regex=".*")):
            assert 50 < max(host.answer()[0]) < 100
        with pytest.raises(GrammarError, match="the model has no token that it allows"):
            host.accepts("é", Constraint.of(choices=["é"]))


def within(part):
    return {"type": "object", "properties": {"ok": {"$ref": "#/$defs/A"}, "a/b": part}, "$defs": {"A": PERSON}}


REFUSED = [
    ({"schema": within({"items": {"uniqueItems": True}})}, "schema: at #/properties/a~1b/items, uniqueItems cannot"),
    ({"schema": within({"anyOf": [{}, {"not": {}, "if": {}}]})}, "at #/properties/a~1b/anyOf/1, if and not cannot"),
    ({"schema": within({"oneOf": [{"type": "string"}, {}]})}, "at #/properties/a~1b, the branches of oneOf may"),
    ({"schema": within({"pattern": "(?=a)"})}, "at #/properties/a~1b, the pattern is refused: look-around"),
    ({"schema": within({"$ref": "#/$defs/B"})}, "at #/properties/a~1b, Pointer '/$defs/B' does not exist"),
    ({"schema": within({"$ref": "other.json"})}, "at #/properties/a~1b, Resource"),
    ({"schema": within({"type": "text"})}, "at #/properties/a~1b, Invalid type: text"),
    ({"schema": {"$ref": "#/$defs/A", "$defs": {"A": {"items": {"not": {}}}}}}, "at #/$defs/A/items, not cannot"),
    ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "at #, Unsatisfiable schema: minimum (2)"),
    ({"schema": {"$ref": "#"}}, "schema: no text matches it"),
    ({"schema": {"properties": 3, "required": 4, "format": []}}, "schema: at #,"),
    ({"schema": '{"type": NaN}'}, "schema: it is not JSON"),
    ({"schema": "[]"}, "it must be a JSON object"),
    ({"schema": '{"items":' * 50_000 + "{}" + "}" * 50_000}, "schema: it is nested too deeply"),
    ({"schema": '{"items":' * 200 + "{}" + "}" * 200}, "schema: it is nested too deeply"),
    ({"schema": {"const": {1, 2}}}, "it is not JSON"),
    ({"schema": int}, "it must be a JSON schema or a pydantic model"),
    ({"regex": "a" * (MOST_CHARACTERS + 1)}, "regex: it has 1,048,577 characters; the limit is 1,048,576"),
    ({"regex": "(a"}, "unclosed group"),
    ({"regex": "\ud800"}, "not valid Unicode"),
    ({"grammar": 'start: "a"\n  | missing'}, 'unknown name: "missing"'),
    ({"grammar": "root = a"}, "is not valid GBNF"),
    ({"grammar": 'start: a "x"\na[stop="x"]: /.*/'}, "kogen cannot follow max_tokens=... or stop=..."),
    ({"choices": "yes"}, "a list of one or more non-empty strings"),
    ({"schema": {}, "regex": "a"}, "regex: it cannot be combined with schema"),
]


@pytest.mark.parametrize(("given", "message"), REFUSED, ids=[message[:50] for _, message in REFUSED])
def test_a_refusal_names_the_place(host, given, message):
    with pytest.raises(GrammarError) as refusal:
        host.grammars.compile(Constraint.of(**given))
    assert message in str(refusal.value)


@pytest.mark.full
def test_a_schema_that_explodes_is_refused_in_time_and_harms_no_other(host):
    branches = [{"anyOf": [{"required": [f"{key}{n}"]} for key in "abc"]} for n in range(40)]
    start = time.monotonic()
    with pytest.raises(GrammarError, match=r"simplify it|too large"):
        host.grammars.compile(Constraint.of(schema={"type": "object", "allOf": branches}))
    assert time.monotonic() - start < 5 * compiling.COMPILE_S
    assert host.accepts("{}", Constraint.json_object())


def test_a_model_without_a_tokenizer_or_an_end_token_is_refused(host):
    for tokenizer, ends, message in ((None, [END], "tokenizer.json"), (host.tokenizer, [], "an end token")):
        with pytest.raises(GrammarError, match=message):
            Grammars(tokenizer, VOCABULARY, ends).compile(Constraint.json_object())
