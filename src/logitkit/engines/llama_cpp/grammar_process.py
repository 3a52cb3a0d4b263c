"""GBNF grammars in a process of their own, which ends when one of them takes too long.

llama.cpp follows every reading of a grammar, in time that can grow tenfold with each character, and
such a call cannot be interrupted. The other grammars are then replayed in a new process.
"""

from __future__ import annotations

import copy
import itertools
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections import deque
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from logitkit.engines.llama_cpp.grammar import Grammar, gbnf_of
from logitkit.engines.llama_cpp.native import Handle, native_call
from logitkit.engines.llama_cpp.vocabulary import Vocabulary

# CPU time, so that a busy machine fails no grammar. One token may take longer than they average.
SECONDS_TO_PARSE, SECONDS_PER_TOKEN, MEAN_SECONDS = 2.0, 0.5, 0.1


class GrammarProcess:
    """It starts with the first grammar, and ends when this object is dropped."""

    def __init__(self, model: Path) -> None:
        self._model, self._lock = model, threading.Lock()
        self._connection: Connection | None = None
        self._known: set[int] = set()
        self._dropped: deque[int] = deque()
        self._numbers = itertools.count()

    def number(self, grammar: RemoteGrammar) -> int:
        weakref.finalize(grammar, self._dropped.append, number := next(self._numbers))
        return number

    def call(self, grammar: RemoteGrammar, action: str, argument: Any) -> Any:
        with self._lock:
            if grammar.number not in self._known:
                self._send(grammar.number, "parse", grammar.source)
                for token in grammar.tokens:
                    self._send(grammar.number, "accept", token)
                self._known.add(grammar.number)
            result = self._send(grammar.number, action, argument)
            if action == "copy":
                self._known.add(argument)
            return result

    def _send(self, number: int, action: str, argument: Any) -> Any:
        connection = self._connection or self._start()
        dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
        self._known.difference_update(dropped)
        try:
            connection.send((number, action, argument, dropped))
            result = connection.recv()
        except (EOFError, OSError):
            self._connection, self._known = None, set()
            self._end()
            limit = SECONDS_TO_PARSE if action == "parse" else SECONDS_PER_TOKEN
            raise ValueError(
                f"llama.cpp could not follow this grammar within {limit} s: make it less "
                "ambiguous, or give it as lark"
            ) from None
        if isinstance(result, Exception):
            raise result
        return result

    def _start(self) -> Connection:
        own, other = Pipe()
        with other:
            # -P keeps the working folder off its path. Its own session keeps Ctrl-C from it.
            command = [sys.executable, "-P", "-m", __name__, str(other.fileno()), str(self._model)]
            process = subprocess.Popen(command, pass_fds=[other.fileno()], start_new_session=True)
        self._end = weakref.finalize(self, _end, process, own)
        self._connection = own
        return own


def _end(process: subprocess.Popen[bytes], connection: Connection) -> None:
    connection.close()
    process.kill()
    process.wait()


class RemoteGrammar:
    """See `logitkit.engine.Grammar`."""

    def __init__(self, process: GrammarProcess, source: object) -> None:
        self._process, self.source = process, gbnf_of(source)
        self.number, self.tokens = process.number(self), list[int]()
        self.allowed(np.empty(0, np.int64))  # A bad grammar raises now.

    def allowed(self, tokens: NDArray[np.int64] | None, /) -> NDArray[np.bool_]:
        verdicts: NDArray[np.bool_] = self._process.call(self, "allowed", tokens)
        return verdicts

    def accept(self, token: int) -> None:
        self._process.call(self, "accept", token)
        self.tokens.append(token)

    def __copy__(self) -> RemoteGrammar:
        other = object.__new__(RemoteGrammar)
        vars(other).update(vars(self), number=self._process.number(other), tokens=self.tokens[:])
        self._process.call(self, "copy", other.number)
        return other


def _serve(connection: Connection, model: str) -> None:
    with native_call():
        params = llama_cpp.llama_model_default_params()
        params.vocab_only = True
        pointer = llama_cpp.llama_model_load_from_file(os.fsencode(model), params)
    vocabulary = Vocabulary(Handle(pointer))
    grammars: dict[int, Grammar] = {}
    left: dict[int, float] = {}  # What remains of the time for each grammar's next token.
    while True:
        number, action, argument, dropped = connection.recv()
        for each in dropped:
            grammars.pop(each, None), left.pop(each, None)
        budget = SECONDS_TO_PARSE if action == "parse" else left.get(number, SECONDS_PER_TOKEN)
        signal.setitimer(signal.ITIMER_PROF, budget)  # Its signal ends the process.
        result: Any = None
        try:
            if action == "parse":
                grammars[number] = Grammar(vocabulary, argument)
            elif action == "copy":
                grammars[argument] = copy.copy(grammars[number])
            else:
                result = getattr(grammars[number], action)(argument)
        except Exception as error:
            result = error
        remaining, _ = signal.setitimer(signal.ITIMER_PROF, 0)
        if action != "parse":
            remaining = min(remaining + MEAN_SECONDS * (action == "accept"), SECONDS_PER_TOKEN)
            left[number] = remaining or 1e-6  # 0 would turn the timer off.
        connection.send(result)


if __name__ == "__main__":
    try:
        _serve(Connection(int(sys.argv[1])), sys.argv[2])
    except (EOFError, ConnectionError):
        sys.exit()
