"""The form of all replies to one prompt, from the options of a call."""

import copy
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from logitkit.checks import check_integer
from logitkit.constraints import Constraint, ConstraintOptions
from logitkit.constraints.schema import is_model_class
from logitkit.decoding.prompt import Prompt, tokenize_prompt
from logitkit.decoding.reply import tools as tool_calls
from logitkit.decoding.reply.answer import ParseAs
from logitkit.decoding.reply.grammar import ReplyGrammar
from logitkit.decoding.reply.parser import ReplyParser
from logitkit.decoding.reply.thinking import TagTokens
from logitkit.decoding.reply.tools import CallReader, ToolCall, ToolChoice
from logitkit.decoding.text import TextStream
from logitkit.engine import ChatOptions, Engine, Grammar, UnusedToolsError, check_tools
from logitkit.token_text import lone_token, puts_space_before_texts

CONSTRAINTS = ("grammar", *ConstraintOptions.__annotations__)
CHAT_ONLY = (*ChatOptions.__annotations__, "tool_choice", "reasoning_budget")


class ReplyOptions(ChatOptions, ConstraintOptions, total=False):
    """The keywords for a chat's prompt, and for the form of the reply."""

    grammar: str | None
    tool_choice: ToolChoice | None
    reasoning_budget: int | None


def split_reply_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of `ReplyOptions` that are given, and all other options."""
    names = ReplyOptions.__annotations__
    return (
        {name: value for name, value in options.items() if name in names and value is not None},
        {name: value for name, value in options.items() if name not in names},
    )


class ReplyFormat:
    """Making one checks the options, tokenises the prompt and compiles the constraint."""

    def __init__(
        self,
        engine: Engine,
        prompt: Prompt,
        options: Mapping[str, Any],
        end_tokens: frozenset[int],
        stops: Sequence[str],
    ) -> None:
        self._engine, self._stops = engine, stops
        self.vocab_size, self.end_tokens = engine.vocab_size, end_tokens
        tools = check_tools(options.get("tools", ()))
        choice = options.get("tool_choice", "auto")
        forced = tool_calls.forced_tools(tools, choice)
        constraint = {name: options[name] for name in CONSTRAINTS if name in options}
        if len(constraint) > 1:
            raise ValueError(f"give {' or '.join(list(constraint)[:2])}, not both")
        if constraint and tools and choice != "none":
            raise ValueError(
                f'{min(constraint)} leaves no room for a call: give tool_choice="none"'
            )

        chat = {name: options[name] for name in ChatOptions.__annotations__ if name in options}
        try:
            self.prompt, is_chat = tokenize_prompt(engine, prompt, **chat)
        except UnusedToolsError:
            if choice == "auto":
                raise
            del chat["tools"]
            self.prompt, is_chat = tokenize_prompt(engine, prompt, **chat)

        self.tags = TagTokens.find(engine) if is_chat else None
        continues = bool(options.get("continue_final_message"))
        if continues and "json_schema" in constraint and _has_begun_json(prompt):
            raise ValueError(
                "json_schema holds for the new text alone, but the message to continue has begun "
                "the JSON: leave that start out"
            )
        self.thinking = self.tags and self.tags.state_after(self.prompt, continues=continues)
        self.reasoning_budget = self._checked_budget(options.get("reasoning_budget"))

        tagged = bool(tools) and tool_calls.asks_for_tagged_calls(engine, self.prompt)
        if tools and choice == "auto" and not tagged:
            raise ValueError(
                f"reading the tool calls of {engine.name} is unsupported, since its chat template "
                'does not ask for JSON in <tool_call> tags: give tool_choice="required" or a '
                'tool\'s name to force a call, or "none" for text'
            )
        self._reader = None
        if tools and choice != "none":
            self._reader = CallReader({tool["function"]["name"] for tool in tools}, tagged)
        self.bans_calls = tagged and choice == "none" and not constraint
        self._shown = self._tags_to_show()

        self._parse_as = _parse_as(constraint)
        if forced:
            constraint = {"lark": tool_calls.call_grammar(engine, forced, tagged=tagged)}
        self.is_constrained = bool(constraint)
        self._gbnf, self._constraint = constraint.pop("grammar", None), None
        if constraint:
            self._constraint = Constraint(engine, end_tokens=end_tokens, **constraint)
        # A finished text gets its end token without a pass: the one that ended the earlier turns.
        used = (token for token in reversed(self.prompt) if token in end_tokens)
        self.end_token = next(used, min(end_tokens, default=None)) if constraint else None
        starts_a_text = (is_chat and not continues) or not any(map(engine.token_bytes, self.prompt))
        self._strip_space = starts_a_text and not constraint and puts_space_before_texts(engine)

    def piece(self, token: int) -> bytes:
        """What the token adds to the reply."""
        if token in self.end_tokens:
            return b""
        return self._shown.get(token) or self._engine.token_bytes(token)

    def parser(self) -> ReplyParser:
        answer = TextStream(self._stops, strip_space=self._strip_space)
        return ReplyParser(answer, self.thinking, self._reader)

    def grammar(self) -> ReplyGrammar | None:
        """A new one for each text. None if the sampler alone decides."""
        grammar: Grammar | None = copy.copy(self._constraint)
        if self._gbnf is not None:
            grammar = self._engine.grammar(self._gbnf)
        is_free = grammar is None and self.reasoning_budget is None
        return None if is_free else ReplyGrammar(self, grammar)

    def read(self, pieces: Iterable[bytes], seed: int = 0) -> dict[str, Any]:
        """The fields of an `Answer`, except its tokens."""
        parser = self.parser()
        deltas = [*map(parser.push, pieces), parser.push(b"", last=True)]
        reasoning = "".join(delta.reasoning for delta in deltas).strip()
        return {
            "text": "".join(delta.text for delta in deltas),
            "reasoning": reasoning if parser.has_thought else None,
            "tool_calls": [
                ToolCall(name, arguments, self._call_id(seed, place))
                for place, (name, arguments) in enumerate(parser.calls)
            ],
            "_parse_as": self._parse_as,
        }

    def _call_id(self, seed: int, place: int) -> str:
        """Mistral's templates demand nine letters or digits."""
        return hashlib.sha256(f"{seed} {len(self.prompt)} {place}".encode()).hexdigest()[:9]

    def _checked_budget(self, budget: int | None) -> int | None:
        if budget is not None and self.tags is None:
            raise ValueError(
                "reasoning_budget needs chat messages, and a model with tokens that enclose a "
                "thought, such as <think>"
            )
        return None if budget is None else check_integer("reasoning_budget", budget, 0)

    def _tags_to_show(self) -> dict[int, bytes]:
        """The parser must see these, and some vocabularies flag them as special."""
        texts = [tool_calls.OPENING, tool_calls.CLOSING] if self._reader else []
        if self.thinking:
            tags = self.thinking.tags
            texts += filter(None, (tags.start, tags.end, tags.header_end))
        tokens = {lone_token(self._engine, text): text.encode() for text in texts}
        return {token: text for token, text in tokens.items() if token is not None}


def _has_begun_json(messages: Any) -> bool:
    content = messages[-1].get("content") if isinstance(messages, Sequence) else None
    return isinstance(content, str) and content.lstrip().startswith(("{", "["))


def _parse_as(constraint: Mapping[str, Any]) -> ParseAs:
    schema: Any = constraint.get("json_schema")
    if schema is None:
        return "text" if constraint else None
    model: ParseAs = schema if is_model_class(schema) else "json"
    return model
