"""Turns a constraint, tools and the form of a reply into one grammar of llguidance's. It runs in a worker."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from kogen.grammar import schemas
from kogen.grammar.constraints import Constraint, GrammarError, Tool, ToolRule
from kogen.text.formats import ReplyFormat
from kogen.text.lark import reply_lark

_LIMITS = LLParserLimits(verbose_errors=False)


def new_matcher(tokenizer: LLTokenizer, source: str) -> LLMatcher:
    return LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)


@dataclass(frozen=True)
class Translator:
    """`special` has the added tokens that no text of a grammar can match."""

    tokenizer: LLTokenizer
    special: Mapping[str, int]

    def translate(
        self, constraint: Constraint | None, rule: ToolRule | None, form: ReplyFormat, where: str
    ) -> tuple[str, LLMatcher]:
        """The source, and a matcher that has made its first mask."""
        parts = [_answer(constraint)] if constraint else []
        if rule or form.start in ("undecided", "reasoning"):
            lark = reply_lark(
                form,
                self.special,
                answer="@answer" if constraint else None,
                tools={tool.name: _arguments(tool) for tool in rule.tools} if rule else {},
                json_rule=lambda schema: f"%json {json.dumps(schemas.spaced(schema))}",
                required=bool(rule and rule.required),
                one_call=bool(rule and rule.one_call),
            )
            parts.insert(0, {"name": "reply", "lark_grammar": lark})
        try:
            return self._checked(parts, where)
        except GrammarError:
            if constraint and constraint.kind == "json":  # This finds the place, if the fault is the schema's.
                schemas.check(schemas.prepared(constraint), where)
            raise

    def _checked(self, parts: list[dict[str, Any]], where: str) -> tuple[str, LLMatcher]:
        source = json.dumps({"grammars": parts})
        matcher = new_matcher(self.tokenizer, source)
        if matcher.is_error():
            raise GrammarError(where, f"{matcher.get_error().strip():.400}")
        mask = int.from_bytes(matcher.compute_bitmask(), "little")
        if matcher.get_error().startswith("NoExtensionBias"):
            raise GrammarError(where, "no text matches it")
        if not (matcher.consume_token(mask.bit_length() - 1) and matcher.rollback(1)):
            problem, _, _ = matcher.get_error().partition("\n")
            raise GrammarError(where, problem.replace("rollback not supported with", "kogen cannot follow"))
        return source, matcher


def _arguments(tool: Tool) -> dict[str, Any]:
    """A tool that is not strict takes any object, if its own schema cannot be enforced."""
    try:
        schema = schemas.prepared(tool.parameters)
        if not (isinstance(schema, dict) and schema.setdefault("type", "object") == "object"):
            raise GrammarError(tool.parameters.where, "at #, the type of a tool's parameters must be object")
        schemas.check(schema, tool.parameters.where)
    except GrammarError:
        if tool.strict:
            raise
        return {"type": "object"}
    return schema


def _answer(constraint: Constraint) -> dict[str, Any]:
    """A part of a grammar, which the others know as `@answer`."""
    if constraint.kind == "json":
        return {"name": "answer", "json_schema": schemas.spaced(schemas.prepared(constraint))}
    if constraint.kind == "regex":
        (part,) = json.loads(LLMatcher.grammar_from_regex(constraint.text))["grammars"]
        return {**part, "name": "answer"}
    if constraint.kind == "choices":
        texts = (json.dumps(text, ensure_ascii=False) for text in json.loads(constraint.text))
        return {"name": "answer", "lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(texts)}"}
    try:
        return {"name": "answer", "lark_grammar": any_to_lark(constraint.text)}
    except Exception as cause:  # The converter raises plain ones.
        problem = f"it has no `start:` rule, as in Lark, and is not valid GBNF: {cause!s:.300}"
        raise GrammarError(constraint.where, problem) from None
