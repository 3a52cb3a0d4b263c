"""The parts of a reply: a thought, an answer under a constraint, and tool calls."""

from logitkit.decoding.reply.answer import Answer, IncompleteError
from logitkit.decoding.reply.format import ReplyFormat, ReplyOptions, split_reply_options
from logitkit.decoding.reply.grammar import ReplyGrammar
from logitkit.decoding.reply.parser import Delta, ReplyParser
from logitkit.decoding.reply.tools import ToolCall

__all__ = [
    "Answer",
    "Delta",
    "IncompleteError",
    "ReplyFormat",
    "ReplyGrammar",
    "ReplyOptions",
    "ReplyParser",
    "ToolCall",
    "split_reply_options",
]
