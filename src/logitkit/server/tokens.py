"""`/tokenize` and `/detokenize`, with the fields of both llama-server and vLLM."""

from logitkit.checks import check_tokens
from logitkit.decoding.prompt import tokenize_prompt
from logitkit.engine import ChatOptions, Engine
from logitkit.server.errors import ApiError
from logitkit.server.fields import Fields, boolean, of_type
from logitkit.server.formats import Json
from logitkit.server.prompts import check_length, read_messages
from logitkit.token_text import bytes_of

_MAX_TEXT = 2**20
_TEXT_FIELDS = ("content", "prompt", "add_special", "add_special_tokens", "parse_special")


def tokenize(body: Json, engine: Engine) -> Json:
    if body.get("messages") is not None:
        fields = Fields(body, frozenset({"messages", *ChatOptions.__annotations__}))
        tokens, _ = tokenize_prompt(engine, read_messages(fields, engine), **fields.values)
    else:
        fields = Fields(body, frozenset(_TEXT_FIELDS))
        fields.convert("content", of_type(str, "a string"), "prompt")
        fields.convert("add_special", boolean, "add_special_tokens")
        if (text := fields.take("prompt", of_type(str, "a string"))) is None:
            raise ApiError("give prompt, content or messages", "prompt")
        check_length(text, fields.names["prompt"], engine, least=_MAX_TEXT)
        start = fields.take("add_special_tokens", boolean)
        tokens = engine.tokenize(
            text,
            start=fields.names["prompt"] == "prompt" if start is None else start,  # Their defaults.
            special=fields.take("parse_special", boolean) is not False,
        )
    return {"tokens": tokens, "count": len(tokens), "max_model_len": engine.context_length}


def detokenize(body: Json, engine: Engine) -> Json:
    if (
        given := Fields(body, frozenset({"tokens"})).take("tokens", of_type(list, "a list"))
    ) is None:
        raise ApiError("give tokens", "tokens")
    check_length(given, "tokens", engine, least=_MAX_TEXT)
    text = bytes_of(engine, check_tokens(given, engine.vocab_size)).decode(errors="replace")
    return {"content": text, "prompt": text}
