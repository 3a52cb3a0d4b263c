"""The thread that runs one model's scheduler."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Mapping, Sequence
from queue import SimpleQueue
from typing import Any

from logitkit.decoding.scheduling import Job, JobScheduler
from logitkit.engine import Engine


class Worker:
    """`defaults` are the options of every request. The thread never waits for a client."""

    def __init__(self, engine: Engine, defaults: Mapping[str, Any], max_prefill: int) -> None:
        self.engine, self.defaults, self.max_prefill = engine, defaults, max_prefill
        self._scheduler = JobScheduler(engine, prefill=max_prefill)
        self._inbox: SimpleQueue[tuple[Sequence[Job], bool] | None] = SimpleQueue()
        self._events: dict[Job, asyncio.Event] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._run, name="logitkit model", daemon=True)
        self._thread.start()

    async def progress(
        self, jobs: Sequence[Job], followers: Sequence[Job], *, reuse: bool
    ) -> AsyncGenerator[None, None]:
        """Runs the jobs, and yields when they or their followers have news. Closing it stops them.

        Without `reuse`, the cache is emptied first if nothing else is running.
        """
        self._loop, event, everyone = (
            asyncio.get_running_loop(),
            asyncio.Event(),
            [*jobs, *followers],
        )
        self._events.update(dict.fromkeys(everyone, event))
        self._inbox.put((jobs, reuse))
        try:
            is_done = not everyone
            while not is_done:
                await event.wait()
                event.clear()
                is_done = all(job.done for job in everyone)
                yield
        finally:
            for job in everyone:
                job.stop()
                del self._events[job]

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        while self._take_jobs():
            try:
                changed = self._scheduler.step()
            except Exception as error:  # It is no single job's.
                changed = list(self._events)
                for job in changed:
                    job.stop(error)
            events = set(filter(None, map(self._events.get, changed)))
            if events and self._loop:
                self._loop.call_soon_threadsafe(_set_all, events)

    def _take_jobs(self) -> bool:
        """Waits only if there is nothing to run. False asks the thread to end."""
        while not (self._inbox.empty() and self._scheduler.has_unfinished):
            if (item := self._inbox.get()) is None:
                return False
            jobs, reuse = item
            if not reuse:
                self._scheduler.clear_if_idle()
            for job in jobs:
                self._scheduler.submit(job)
        return True


def _set_all(events: set[asyncio.Event]) -> None:
    for event in events:
        event.set()
