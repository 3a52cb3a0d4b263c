"""An engine whose every row depends on all that its sequence holds."""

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
