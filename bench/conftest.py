"""Times contenders side by side, and ends the run with their ratios and goals."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from results import OURS, Result, plot
from rows import CACHE

import logitkit as lk

RESULTS: list[Result] = []


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)
    lk.set_num_threads(1)


def module_of(request: pytest.FixtureRequest) -> str:
    return request.path.stem.removeprefix("test_")


def twin_of(benchmark: BenchmarkFixture, request: pytest.FixtureRequest) -> BenchmarkFixture:
    """pytest-benchmark times one call a test; peers must run back to back, in the same test."""
    session = request.config._benchmarksession
    return BenchmarkFixture(
        request.node,
        add_stats=session.benchmarks.append,
        logger=session.logger,
        warner=request.node.warn,
        disabled=benchmark.disabled,
        **session.options,
    )


@pytest.fixture
def race(benchmark: BenchmarkFixture, request: pytest.FixtureRequest) -> Callable[..., None]:
    """race(contenders, refreshes, goals)

    Before each timed call, the next of `refreshes` writes an input. A contender's time is the mean,
    over inputs, of the median on each: slow inputs count, and a busy machine does not. A goal is
    the least ratio of a peer's time to ours; "best" is the fastest peer.
    """

    def run(
        contenders: Mapping[str, Callable[[], Any]],
        refreshes: Sequence[Callable[[], Any]] = (),
        goals: Mapping[str, float] | None = None,
        repeat: int = 1,
    ) -> None:
        work = request.node.name.removeprefix("test_")
        inputs, microseconds = len(refreshes) or 1, {}
        for name, call in contenders.items():
            writes = itertools.cycle(refreshes or [lambda: None])

            def setup(writes=writes) -> None:
                next(writes)()

            setup()
            call()
            start = time.perf_counter()
            call()
            passes = int(np.clip(0.1 / (inputs * (time.perf_counter() - start)), 3, 15))
            timer = benchmark if name == OURS else twin_of(benchmark, request)
            timer.group, timer.name = work, name
            options = {"setup": setup} if refreshes else {"iterations": repeat}
            timer.pedantic(call, rounds=inputs * passes, **options)
            if timer.stats:
                times = np.reshape(timer.stats.stats.data, (passes, inputs))
                microseconds[name] = 1e6 * float(np.median(times, axis=0).mean())
        if microseconds:
            RESULTS.append(Result(module_of(request), work, microseconds, goals or {}))

    return run


@pytest.fixture
def record(request: pytest.FixtureRequest) -> Callable[..., None]:
    """record(seconds by contender, goals), for times that a test takes itself."""

    def add(seconds: Mapping[str, float], goals: Mapping[str, float], part: str = "") -> None:
        microseconds = {name: 1e6 * each for name, each in seconds.items()}
        work = f"{request.node.name.removeprefix('test_')} {part}".strip()
        RESULTS.append(Result(module_of(request), work, microseconds, goals))

    return add


@pytest.fixture
def timed(benchmark: BenchmarkFixture) -> Callable[..., float]:
    """timed(job, count) warms up on one input, and then gives the seconds of job(count, seed)."""
    benchmark.pedantic(lambda: None)

    def run(job: Callable[[int, int], object], count: int) -> float:
        if not benchmark.disabled:
            job(1, 0)
        started = time.perf_counter()
        job(1 if benchmark.disabled else count, 1)
        return time.perf_counter() - started

    return run


def pytest_terminal_summary(terminalreporter: Any) -> None:
    if not RESULTS:
        return
    terminalreporter.section(f"logitkit on {lk.isa()}: time, plain reads, peers' us (ratio)")
    for result in RESULTS:
        terminalreporter.write_line(str(result))
    missed = sum(bool(result.misses) for result in RESULTS)
    CACHE.mkdir(parents=True, exist_ok=True)
    plot(RESULTS, f"logitkit on {lk.isa()}: a dot for each case", path := CACHE / "speed.png")
    terminalreporter.write_line(f"{missed} of {len(RESULTS)} missed a goal. The plot is {path}")
