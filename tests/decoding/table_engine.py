"""An engine whose logits are written down."""

import numpy as np

from logitkit.kernels import Rows


class TableEngine:
    """The row after n tokens is `table[n - 1]`, or the table's last. An exception is raised."""

    name = "table"
    max_sequences = max_outputs = 4
    context_length = 12
    version = 0
    size = 1
    invariant = True

    def __init__(self, pieces, table, end_tokens=()):
        self.pieces, self.table = pieces, table
        self.vocab_size, self.end_tokens = len(pieces), frozenset(end_tokens)
        self.cache = [[] for _ in range(self.max_sequences)]

    def tokenize(self, text, *, start=True, special=False):
        return []

    def tokenize_chat(self, messages):
        return [0]

    def token_bytes(self, token, *, special=False):
        return self.pieces[token]

    def grammar(self, gbnf=None, *, json_schema=None):
        raise ValueError("this engine has no grammars")

    def tokens(self, sequence):
        return list(self.cache[sequence])

    def feed(self, feeds):
        self.version += 1
        rows = []
        for sequence, tokens, outputs in feeds:
            self.cache[sequence] += tokens
            if not outputs:
                continue
            rows.append(self.table[min(len(self.cache[sequence]), len(self.table)) - 1])
            if isinstance(rows[-1], BaseException):
                raise rows[-1]
        return Rows(np.array(rows, np.float32).reshape(len(rows), -1 if rows else 1))

    def fork(self, source, target):
        self.cache[target] = self.tokens(source)

    def truncate(self, sequence, length):
        del self.cache[sequence][length:]
        return length

    def close(self):
        pass
