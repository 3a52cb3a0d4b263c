"""An engine with a small real tokenizer and chat template, whose logits follow a script."""

import json
import zlib

import jinja2
import numpy as np

from logitkit.base_engine import BaseEngine
from logitkit.engine import check_feeds
from logitkit.engines import vocabulary
from logitkit.engines.chat import tokenize_chat
from logitkit.kernels import Rows

WORDS = ['{"', '":', '": "', '",', '"}', ' "', "\n\n", "name", "age", "true", "null", "12", "ab"]
THINK = ["<think>", "</think>"]
CALL = ["<tool_call>", "</tool_call>"]
TEMPLATE = (
    '{% if tools %}<s>system\n{{ tools | tojson }} Call as <tool_call>{"name": ...}</tool_call>'
    "</s>{% endif %}{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif opened %}<think>\n{% endif %}"
    "{% endif %}"
)
END = 1


class Vocabulary(vocabulary.Vocabulary):
    """All bytes and a few words. The longest piece wins."""

    def __init__(self, visible, special, template):
        added = ["<s>", "</s>", *special, *visible]
        self.special_count = 2 + len(special)
        self.pieces = [text.encode() for text in added + WORDS] + [bytes([i]) for i in range(256)]
        self.vocab_size = len(self.pieces)
        self._ids = {piece: token for token, piece in enumerate(self.pieces)}
        flagged = {
            text: vocabulary.AddedToken(i, i < self.special_count, False, False)
            for i, text in enumerate(added)
        }
        super().__init__(flagged, [], template)

    def token_bytes(self, token, *, special=False):
        return self.pieces[token] if special or token >= self.special_count else b""

    def _encode(self, text, *, special):
        data, tokens, lowest = text.encode(), [], 0 if special else self.special_count
        while data:
            starts = (self._ids.get(data[:size], -1) for size in range(16, 0, -1))
            tokens.append(next(token for token in starts if token >= lowest))
            data = data[len(self.pieces[tokens[-1]]) :]
        return tokens


class Template:
    def __init__(self, text):
        environment = jinja2.Environment()
        environment.filters["tojson"] = json.dumps
        self._text, self._template = text, environment.from_string(text)

    def source(self, tools):
        return self._text

    def render(self, messages, add_generation_prompt, **variables):
        return self._template.render(
            messages=messages, add_generation_prompt=add_generation_prompt, **variables
        )


class ScriptedEngine(BaseEngine):
    """Its logits are noise that depends on the text alone, plus `bias` by piece.

    Where `script(reply so far)` gives a text, that text's first token gets far more.
    """

    name = "scripted"
    end_tokens = frozenset({END})
    max_sequences, max_outputs, context_length = 8, 32, 4096
    version, size, invariant = 0, 1, True

    def __init__(self, script=None, *, visible=(), special=(), template=TEMPLATE, bias=None):
        super().__init__(Vocabulary(visible, special, template))
        self.vocab_size = self._parts.vocab_size
        self.passes = 0
        self._script = saying(script) if isinstance(script, str) else script
        self._template = Template(template)
        self._bias = np.array([(bias or {}).get(each, 0) for each in self._parts.pieces])
        self._cache = [[] for _ in range(self.max_sequences)]
        self._prompt_length = 0

    @property
    def _vocabulary(self):
        return self._parts

    def _gbnf_grammar(self, gbnf):
        raise ValueError("this engine has no GBNF")

    def tokenize_chat(self, messages, **options):
        tokens = tokenize_chat(messages, self._template, self._parts, self.name, **options)
        self._prompt_length = len(tokens)
        return tokens

    def tokens(self, sequence):
        return list(self._cache[sequence])

    def feed(self, feeds):
        rows = []
        for sequence, tokens, outputs in check_feeds(self, feeds, list(map(len, self._cache))):
            (text := self._cache[sequence]).extend(tokens)
            rows += [self._row(text[: len(text) - back]) for back in reversed(range(outputs))]
        self.version += 1
        self.passes += 1
        return Rows(np.array(rows, np.float32).reshape(-1, self.vocab_size))

    def _row(self, tokens):
        seed = zlib.crc32(np.array(tokens).tobytes())
        row = np.random.default_rng(seed).normal(size=self.vocab_size) + self._bias
        if self._script and (
            rest := self._script(self.detokenize(tokens[self._prompt_length :], special=True))
        ):
            row[self.tokenize(rest, special=True)[0]] += 100
        return row

    def fork(self, source, target):
        self._cache[target] = self.tokens(source)
        self.version += 1

    def truncate(self, sequence, length):
        del self._cache[sequence][length:]
        self.version += 1
        return length


def saying(text):
    """A script that says this text and ends. Once it is led astray, it has no preference."""
    text += "</s>"
    return lambda reply: text.removeprefix(reply) if text.startswith(reply) else ""
