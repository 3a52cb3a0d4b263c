"""An engine whose every row depends on all that its sequence holds."""

import zlib

import numpy as np
from decoding.table_engine import TableEngine

from logitkit.kernels import Rows

LETTERS = "abcdefg"
BOS = len(LETTERS)


class HashEngine(TableEngine):
    """A token for each letter, and a BOS. Rows end in padding that would win if it were read."""

    def __init__(self, salt=0, *, bos=False, recurrent=False, padding=2, **limits):
        vars(self).update({"context_length": 64} | limits)
        super().__init__([*(letter.encode() for letter in LETTERS), b""], None)
        self.salt, self.bos, self.recurrent, self.padding = salt, bos, recurrent, padding
        self.fed = 0

    def row(self, tokens):
        random = np.random.default_rng([self.salt, len(tokens), *tokens])
        return random.normal(0, 2, self.vocab_size).astype(np.float32)

    def tokenize(self, text, *, start=True, special=False):
        return [BOS] * (start and self.bos) + [LETTERS.index(letter) for letter in text]

    def feed(self, feeds):
        self.version += 1
        rows = []
        for sequence, tokens, outputs in feeds:
            cache = self.cache[sequence]
            cache += tokens
            self.fed += len(tokens)
            assert tokens
            assert len(cache) <= self.context_length
            assert 0 <= outputs <= min(len(tokens), self.max_outputs)
            rows += [self.row(cache[: end + 1]) for end in range(len(cache) - outputs, len(cache))]
        table = np.array(rows, np.float32).reshape(len(rows), self.vocab_size)
        return Rows(np.pad(table, [(0, 0), (0, self.padding)], constant_values=99))

    def truncate(self, sequence, length):
        self.version += 1
        forgets = self.recurrent and length < len(self.cache[sequence])
        return super().truncate(sequence, 0 if forgets else length)


PIECES = [bytes([letter]) for letter in b"abcdefgh"]


class NamedEngine(HashEngine):
    """Its name sets its logits. From `fails_at` tokens on, it raises or adds `failure` to them."""

    def __init__(self, name, pieces=PIECES, end_tokens=(), fails_at=None, failure=None):
        super().__init__(zlib.crc32(name.encode()), padding=0, max_sequences=128, max_outputs=128)
        TableEngine.__init__(self, pieces, None, end_tokens)
        self.name, self.fails_at, self.failure = name, fails_at, failure
        self.calls = 0

    def feed(self, feeds):
        self.calls += 1
        longest = max(len(self.cache[feed.sequence]) + len(feed.tokens) for feed in feeds)
        if self.fails_at is None or longest < self.fails_at:
            return super().feed(feeds)
        if self.failure is None:
            raise OSError("out of order")
        return Rows(super().feed(feeds).buffers[0] + np.float32(self.failure))

    def tokenize(self, text, *, start=True, special=False):
        return []


class MarkovEngine(HashEngine):
    """The row after token t is `rows[t]`."""

    def __init__(self, rows, **options):
        super().__init__(**options)
        self.rows = np.float32(rows)

    def row(self, tokens):
        return self.rows[tokens[-1]]


class NearEngine(HashEngine):
    """A drafter whose logits are those of `HashEngine()`, give or take `error`."""

    def __init__(self, error=1.0, **options):
        super().__init__(**options)
        self.error = error

    def row(self, tokens):
        noise = np.random.default_rng([99, *tokens]).normal(0, self.error, self.vocab_size)
        return super().row(tokens) + np.float32(noise)
