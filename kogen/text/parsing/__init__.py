"""Splits a reply into reasoning, answer and tool calls while it is being written. Callers use `reader`.

The parsers are generators that read from a `Scanner` as if the whole reply were there, and are suspended whenever it
runs out of text. So the result cannot depend on how the reply is cut into tokens.

transformers' `ResponseParser` is the reference in the tests. It does not serve here: it gives a call only once that is
whole, raises on a malformed one, and needs a description that few checkpoints have. `openai-harmony` downloads a
vocabulary of its own, which a server may not be able to do.
"""
