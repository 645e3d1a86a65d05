"""A whole reply as a grammar: any reasoning, and then the answer or calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from kogen.text.formats import HARMONY_FINAL, CallSyntax, ReplyFormat
from kogen.text.lark.arguments import Arguments
from kogen.text.lark.rules import ANY_TEXT, Rules, either, quoted, without
from kogen.text.schemas import Schema

_GAP = r"/\n{1,2}/?"  # Before or after the reasoning. It is short, so that a model cannot run away in it.
_LIKE_A_BARE_CALL = r'/\s*\{\s*"((name|type|id)"\s*:\s*|arguments|parameters)"(?s:.*)/'


def reply_lark(
    form: ReplyFormat,
    tokens: Mapping[str, int],
    answer: str | None,
    tools: Mapping[str, Schema],
    json_rule: Callable[[Schema], str],
    required: bool = False,
    one_call: bool = False,
) -> str:
    """`answer` is an expression, or None for free text, which calls may follow. A `required` call leaves no answer.

    `tools` has the schema of the arguments of each tool that may be called. See `Rules` for `tokens` and `json_rule`.
    """
    rules, tags = Rules(tokens, json_rule), form.reasoning
    in_final = form.harmony and form.start == "answer"
    final = rules.literal(HARMONY_FINAL) if form.harmony and not in_final else ""
    options, text = list[str](), ANY_TEXT
    may_open = form.start == "undecided" and not form.harmony
    if may_open and rules.is_plain(tags.opening):
        text = rf"({text} & ~(/\s*/ {quoted(tags.opening)} {text}))"
    if tools and form.calls:
        calls = _Calls(rules, form.calls, tools, text, one_call or form.harmony or not form.parallel_calls)
        if form.harmony:
            options.append(f"{rules.literal(tags.closing) if in_final else ''} {calls.alone(as_json=False)}")
        elif answer or required:
            options.append(calls.alone(as_json=form.calls.bare))
        else:
            options.append(calls.after_text())
            text = calls.text
    if not required:
        options.append(f"{final} {answer or rules.terminal(text)}")
    body = rules.rule(" | ".join(options))
    if form.start == "answer":
        return rules.source(body)
    gap = "" if form.harmony else _GAP
    after_reasoning = f"{rules.text_then(tags.closing)} {gap} {body}"
    if form.start == "reasoning":
        return rules.source(after_reasoning)
    opening = rules.text_then(tags.opening, r"/\n{0,2}/") if may_open else rules.literal(tags.opening)
    return rules.source(f"{opening} {after_reasoning} | {body}")


class _Calls:
    """`text` is an expression for text that has no call."""

    def __init__(
        self, rules: Rules, syntax: CallSyntax, tools: Mapping[str, Schema], text: str, one_call: bool
    ) -> None:
        self._rules, self._syntax, self._one_call = rules, syntax, one_call
        self._arguments = {name: Arguments(rules, syntax, schema).expression() for name, schema in tools.items()}
        self.text = without([trigger for trigger in syntax.triggers if rules.is_plain(trigger)], text)
        if syntax.bare:
            self.text = f"({self.text} & ~{_LIKE_A_BARE_CALL})"

    def alone(self, as_json: bool) -> str:
        return either(self._from(start, as_json) for start in self._starts())

    def after_text(self) -> str:
        options = []
        for start in self._starts():
            if trigger := max((one for one in self._syntax.triggers if start.startswith(one)), key=len, default=""):
                before = self._rules.text_then(trigger, self.text)
                options.append(f"{before} {self._from(start.removeprefix(trigger), as_json=False)}")
            else:
                options.append(f"{self._rules.terminal(f'{_GAP} {quoted(start)}')} {self._from('', as_json=False)}")
        return either(options)

    def _starts(self) -> list[str]:
        """The ways to write all that precedes the first name."""
        syntax = self._syntax
        heads = [head.partition("{name}")[0] for head in syntax.heads]
        usual = syntax.opening + heads[0]
        if syntax.json_after:
            rest = usual.removeprefix(syntax.json_after[0])
            return list(dict.fromkeys([usual, *(opening + rest for opening in syntax.json_after)]))
        return [usual] if syntax.opening else list(dict.fromkeys(heads))

    def _from(self, start: str, as_json: bool) -> str:
        """The calls, of which `start` is what is left to write before the first name."""
        rules, syntax = self._rules, self._syntax
        before, _, after = syntax.heads[0].partition("{name}")
        quote = '"' if as_json else ""  # It belongs to the name's lexeme.
        named = []
        for name, arguments in self._arguments.items():
            parts = (rules.literal(part, as_json) for part in (quote + name + after).split("{id}"))
            named.append(f"{' /[0-9]{1,4}/ '.join(parts)} {arguments}")
        call = rules.rule(f"{either(named)} {rules.literal(syntax.tail)}")
        more = f"({rules.literal((syntax.separator + before).removesuffix(quote))} {call})*"
        first = rules.literal(start.removesuffix(quote), as_json)
        return f"{first} {call} {'' if self._one_call else more} {rules.literal(syntax.closing)}"
