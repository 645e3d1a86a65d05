"""The form of a reply as a grammar, in llguidance's dialect of Lark. Whatever matches it, `parsing` reads as meant."""

from kogen.text.lark.replies import reply_lark

__all__ = ["reply_lark"]
