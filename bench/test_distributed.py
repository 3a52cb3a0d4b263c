"""logitkit.distributed against gathering bfloat16 logits, over gloo on loopback."""

import pytest
import sharded
from rows import rows_of
from support.ranks import started

WORK = {
    "argmax": ("argmax", "real", {}),
    "temperature": ("sample", "real", {"temperature": 0.8}),
    "top_k": ("sample", "real", {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}),
    "top_p": ("sample", "real", {"top_p": 0.95}),
    "top_p_flat": ("sample", "flat", {"top_p": 0.95}),
    "low_top_p_flat": ("sample", "flat", {"top_p": 0.5}),
    "nll": ("nll", "real", {}),
    "top_logprobs": ("top_logprobs", "real", {}),
}


@pytest.fixture(scope="module", params=[2, 4], ids="{}ranks".format)
def ranks(request):
    rows_of("real", sharded.WIDTH)  # computed once, not by each rank
    with started(request.param) as group:
        yield group


@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.parametrize("work", WORK)
def test_shards(ranks, work, batch, pytestconfig, record, capsys):
    is_timed = not pytestconfig.getoption("benchmark_disable")
    name, kind, settings = WORK[work]
    steps, passes = (1, 1) if not is_timed else (24, 5) if batch == 1 else (3, 3)
    by_rank = ranks.all(sharded.measure, name, kind, batch, settings, steps, passes)
    seconds, sent, shard = by_rank[0]
    assert sent < shard / 10
    if is_timed:
        slowest = {contender: max(each[0][contender] for each in by_rank) for contender in seconds}
        record(slowest, {"best": 1})
        with capsys.disabled():
            print(f"\n{work}, {batch} rows: a rank gives {sent:,.0f} bytes, not {shard:,}", end="")
