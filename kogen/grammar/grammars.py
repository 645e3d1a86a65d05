"""Compiles what a request asks of its reply into a grammar that the engine can follow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from kogen.grammar.constraints import MOST_CHARACTERS, Constraint, GrammarError, ToolRule
from kogen.grammar.workers import Workers
from kogen.io.processes import Ended, NoAnswer
from kogen.text.formats import ReplyFormat
from kogen.text.tokenizer import Tokenizer

COMPILE_S = 2.0  # Of CPU time, which the worker bounds itself.
_ANSWER_S = 10 * COMPILE_S
_CACHED = 32


@dataclass(frozen=True)
class Grammar:
    """`source` is llguidance's, and `where` names it in errors. Any number of jobs may use it at once."""

    source: str = field(repr=False)
    where: str
    constrains_answer: bool  # If not, it is only for calls.
    workers: Workers

    @property
    def vocabulary(self) -> int:
        return self.workers.vocabulary


class Grammars:
    """For any number of threads. It starts no process until a request has a grammar."""

    def __init__(self, tokenizer: Tokenizer | None, vocabulary: int, end_tokens: Sequence[int]) -> None:
        self._workers = Workers(tokenizer, vocabulary, end_tokens)
        self._compile = lru_cache(_CACHED)(self._workers_compile)

    def compile(
        self, constraint: Constraint | None, rule: ToolRule | None = None, form: ReplyFormat | None = None
    ) -> Grammar | None:
        """None if the reply is free. With both, the reply is calls or an answer that meets the constraint."""
        if rule and not rule.tools:
            rule = None
        if not (blamed := constraint or (rule if rule and rule.binds else None)):
            return None
        if rule and not (form and form.calls):
            raise GrammarError(rule.where, "they need a prompt of chat messages")
        if rule and (size := sum(len(tool.parameters.text) for tool in rule.tools)) > MOST_CHARACTERS:
            raise GrammarError(rule.where, f"their schemas have {size:,} characters; the limit is {MOST_CHARACTERS:,}")
        return self._compile(constraint, rule, replace(form or ReplyFormat(), tools=()), blamed.where)

    def close(self) -> None:
        self._workers.close()

    def _workers_compile(
        self, constraint: Constraint | None, rule: ToolRule | None, form: ReplyFormat, where: str
    ) -> Grammar:
        worker = self._workers.take(where)
        try:
            answer = worker.process.exchange(("compile", constraint, rule, form, where), _ANSWER_S)
        except (Ended, NoAnswer):
            worker.kill()
            raise too_complex(where) from None
        if isinstance(answer, GrammarError):
            self._workers.give_back(worker)
            raise answer
        worker.latest = answer
        self._workers.give_back(worker)
        return Grammar(answer, where, constraint is not None, self._workers)


def too_complex(where: str) -> GrammarError:
    return GrammarError(where, f"compiling it takes more than {COMPILE_S:g} s, or too much memory; simplify it")
