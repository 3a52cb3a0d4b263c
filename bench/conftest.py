"""Times contenders side by side, and ends the run with their ratios and goals."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

import logitkit as lk

OURS, READ = "logitkit", "read"


class Result(NamedTuple):
    work: str
    microseconds: dict[str, float]
    goals: Mapping[str, float]


RESULTS: list[Result] = []


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)
    lk.set_num_threads(1)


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
            RESULTS.append(Result(work, microseconds, goals or {}))

    return run


@pytest.fixture
def record(request: pytest.FixtureRequest) -> Callable[..., None]:
    """record(seconds by contender, goals), for times that a test takes itself."""

    def add(seconds: Mapping[str, float], goals: Mapping[str, float]) -> None:
        microseconds = {name: 1e6 * each for name, each in seconds.items()}
        RESULTS.append(Result(request.node.name.removeprefix("test_"), microseconds, goals))

    return add


def describe(result: Result) -> str:
    times = dict(result.microseconds)
    ours = times.pop(OURS)
    ratios = {name: peer / ours for name, peer in times.items()}
    peers = {name: ratio for name, ratio in ratios.items() if name != READ}
    cells = [f"{ours:8.2f} us", f"{1 / ratios[READ]:5.2f} reads" if READ in ratios else " " * 11]
    cells += [f"{name} {times[name]:.4g} ({ratio:.3g}x)" for name, ratio in peers.items()]
    ratios["best"] = min(peers.values(), default=np.inf)
    for name, goal in result.goals.items():
        if ratios[name] < goal:
            cells.append(
                f"MISSED {1 / goal:.3g} reads" if name == READ else f"MISSED {goal:.3g}x {name}"
            )
    return f"{result.work:58}" + "  ".join(cells)


def pytest_terminal_summary(terminalreporter: Any) -> None:
    if RESULTS:
        terminalreporter.section(f"logitkit on {lk.isa()}: time, plain reads, peers' us (ratio)")
        for result in RESULTS:
            terminalreporter.write_line(describe(result))
