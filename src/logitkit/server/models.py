"""The models of a server. One is in memory at a time."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing
from typing import Any

from logitkit.decoding.fusion import engines_in
from logitkit.engine import Engine
from logitkit.server.errors import ApiError
from logitkit.server.worker import Worker

Loader = Callable[[ExitStack], tuple[Engine, dict[str, Any]]]
"""Gives an engine and the options of every request, and leaves their closing to the stack."""


class Models:
    """Making one loads each model in turn, so that a bad one shows at once. The first stays."""

    def __init__(self, loaders: Mapping[str, Loader], max_prefill: int) -> None:
        self.names, self._loaders, self._max_prefill = list(loaders), loaders, max_prefill
        self._resources, self._loading = ExitStack(), ThreadPoolExecutor(1)
        for name in reversed(self.names):
            self._load(name)
        self._wanted, self._ready = self.names[0], self._loading.submit(lambda: None)
        self._turn, self._unused, self._users = asyncio.Lock(), asyncio.Event(), 0
        self._unused.set()

    def name_for(self, given: object) -> str:
        """A lone model answers to any name, since many clients have one built in."""
        if given in self.names:
            return str(given)
        if not isinstance(given, str | None):
            raise ApiError(f"model must be a string, got {given!r:.60}", "model")
        if given and len(self.names) > 1:
            message = f"there is no model {given!r:.100}: choose from {', '.join(self.names)}"
            raise ApiError(message, "model", 404, "model_not_found")
        return self.names[0]

    @asynccontextmanager
    async def use(self, name: str) -> AsyncIterator[Worker]:
        """Requests take their turns in order, so another model waits only for those before it."""
        async with self._turn:
            if name != self._wanted or (self._ready.done() and self._ready.exception()):
                await self._unused.wait()
                self._wanted, self._ready = name, self._loading.submit(self._load, name)
            try:
                await asyncio.shield(asyncio.wrap_future(self._ready))
            except Exception as error:
                raise ApiError(f"cannot load {name}: {error}", "model", 503) from error
            self._users += 1
            self._unused.clear()
        try:
            yield self._worker
        finally:
            self._users -= 1
            if not self._users:
                self._unused.set()

    def close(self) -> None:
        self._loading.shutdown()
        self._resources.close()

    def _load(self, name: str) -> None:
        self._resources.close()
        engine, defaults = self._loaders[name](self._resources)
        for each in engines_in(engine):
            self._resources.callback(each.close)
            if isolate := getattr(each, "isolate_grammars", None):
                isolate()
        worker = Worker(engine, defaults, self._max_prefill)
        self._worker = self._resources.enter_context(closing(worker))
