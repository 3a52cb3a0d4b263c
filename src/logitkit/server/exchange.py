"""A request's way from its body to its response. The work never waits for the client."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from logitkit.server import fields as api
from logitkit.server.choices import Update
from logitkit.server.completion import Completion, count_choices
from logitkit.server.errors import ApiError, blamed
from logitkit.server.formats import Format, Json, usage_of
from logitkit.server.models import Models
from logitkit.server.worker import Worker

Events = asyncio.Queue[str | ApiError | None]
_SECONDS_TO_READ = 60
_GONE = 499  # nginx's status for a client that has left. Nobody reads it.


class Exchanges:
    """The requests in progress. Together they may ask for `max_queue` choices."""

    def __init__(self, models: Models, max_queue: int) -> None:
        self._models, self._max_queue = models, max_queue
        self._active: dict[asyncio.Task[None], tuple[Events, int]] = {}
        self._watchers: set[asyncio.Task[None]] = set()
        self._is_closing = False

    @property
    def load(self) -> int:
        return sum(count for _, count in self._active.values())

    async def respond(self, request: Request, *, is_chat: bool) -> Response:
        body = await read_body(request)
        name = self._models.name_for(body.get("model"))
        fields = api.Fields(body, api.CHAT if is_chat else api.COMPLETION)
        is_stream = bool(fields.take("stream", api.boolean))
        self._check_room(count := count_choices(fields))
        events: Events = asyncio.Queue()
        task = asyncio.create_task(self._produce(name, fields, events, is_chat, is_stream))
        self._active[task] = events, count
        task.add_done_callback(self._finish)
        self._watchers.add(watcher := asyncio.create_task(_cancel_on_disconnect(request, task)))
        watcher.add_done_callback(self._watchers.discard)
        # The status waits for the first token, so that most failures still have one.
        if isinstance(first := await events.get(), ApiError):
            raise first
        if first is None:
            return Response(status_code=_GONE)
        if not is_stream:
            return Response(first, media_type="application/json")
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(_as_events(first, events), 200, headers, "text/event-stream")

    def close(self) -> None:
        self._is_closing = True
        for task, (events, _) in self._active.items():
            if task.cancel():
                events.put_nowait(_shutting_down())

    def _check_room(self, count: int) -> None:
        if self._is_closing:
            raise _shutting_down()
        if count > (most := min(self._max_queue, api.MAX_CHOICES)):
            raise ApiError(f"n and prompt ask for {count} choices, and the limit is {most}", "n")
        if self.load + count > self._max_queue:
            message = f"the queue of {self._max_queue} choices is full: try again later"
            raise ApiError(message, status=429, code="queue_full")

    def _finish(self, task: asyncio.Task[None]) -> None:
        events, _ = self._active.pop(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            events.put_nowait(blamed(error, {}, 500))
        events.put_nowait(None)
        task.get_loop().call_later(_SECONDS_TO_READ, _drop_unread, events)

    async def _produce(
        self, name: str, fields: api.Fields, events: Events, is_chat: bool, is_stream: bool
    ) -> None:
        has_usage = api.read_stream_options(fields)
        form, tokens = Format(name, is_chat=is_chat, is_stream=is_stream), 0
        whole: dict[int, Update] = {}
        async with self._models.use(name) as worker:
            completion = await _prepare(fields, worker, is_chat)
            async with aclosing(completion.updates()) as steps:
                async for updates in steps:
                    for update in updates:
                        tokens += update.token_count
                        if is_stream:
                            events.put_nowait(await _encode(form, [update]))
                        else:
                            whole.setdefault(update.index, Update(update.index)).add(update)
        if has_usage or not is_stream:
            choices = [whole[index] for index in sorted(whole)]
            usage = usage_of(completion.prompt_tokens, tokens)
            events.put_nowait(await _encode(form, choices, usage))


async def _prepare(fields: api.Fields, worker: Worker, is_chat: bool) -> Completion:
    """A thread cannot be cancelled, so the request keeps its place in the queue until that ends."""
    abandoned = threading.Event()
    work = asyncio.ensure_future(asyncio.to_thread(Completion, fields, worker, is_chat, abandoned))
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        abandoned.set()
        await asyncio.gather(work, return_exceptions=True)
        raise
    except Exception as error:  # A chat template may raise anything at a bad message.
        raise blamed(error, fields.names) from None


async def read_body(request: Request) -> dict[str, Any]:
    # Any web page may post another type without asking the server first.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise ApiError("the Content-Type must be application/json", status=415)
    try:
        body = json.loads(await request.body())
    except ClientDisconnect:
        raise ApiError("the client has left", status=_GONE) from None
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise ApiError("the body must be a JSON object")
    return body


def as_response(body: Json, status: int = 200) -> Response:
    """In ASCII, since an error may quote a lone surrogate, which UTF-8 cannot hold."""
    return Response(json.dumps(body), status, media_type="application/json")


async def _encode(form: Format, updates: list[Update], usage: Json | None = None) -> str:
    """Many logprobs take long, and the event loop is every client's."""
    if sum(len(each.logprobs or ()) for each in updates) < 16:
        return json.dumps(form.reply(updates, usage))
    encoder = json.JSONEncoder()  # In pieces, since one call would hold the GIL throughout.
    return await asyncio.to_thread(lambda: "".join(encoder.iterencode(form.reply(updates, usage))))


def _drop_unread(events: Events) -> None:
    if events.qsize() > 1:
        while not events.empty():
            events.get_nowait()
        events.put_nowait(ApiError(f"the reply lay unread for {_SECONDS_TO_READ} s", status=408))


def _shutting_down() -> ApiError:
    return ApiError("the server is shutting down", status=503)


async def _cancel_on_disconnect(request: Request, task: asyncio.Task[None]) -> None:
    """The body has been read, so the next message is the end of the connection or the response."""
    await request.receive()
    task.cancel()


async def _as_events(event: str | ApiError | None, events: Events) -> AsyncIterator[str]:
    while isinstance(event, str):
        yield f"data: {event}\n\n"
        event = await events.get()
    yield "data: [DONE]\n\n" if event is None else f"data: {json.dumps(event.body())}\n\n"
