"""Many requests at once, on engines whose logits are known. Each is held to its run alone."""

import gc
import itertools
import math
import os
import threading
import weakref

import numpy as np
import pytest
from decoding.hash_engine import LETTERS, HashEngine, NearEngine
from hypothesis import given, settings, strategies as st

import logitkit as lk
from logitkit.engine import check_feeds

seeded = settings(
    max_examples=12 if os.environ.get("LOGITKIT_QUICK") else 100,
    deadline=None,
    derandomize=True,
    database=None,
)
STORY = "badcafegabedfacedcabbage"


class CellEngine(HashEngine):
    """As in llama.cpp, forks share cells, and a feed that finds none left raises."""

    def __init__(self, salt=0, **options):
        super().__init__(salt, **{"max_outputs": 32, "cache_size": 64, "padding": 0} | options)
        self.cells = [[] for _ in self.cache]
        self.passes, self.overflows, self._numbers = [], 0, itertools.count()

    def feed(self, feeds):
        check_feeds(self, feeds, list(map(len, self.cache)))
        if (
            len(set().union(*self.cells)) + sum(len(each.tokens) for each in feeds)
            > self.cache_size
        ):
            self.overflows += 1
            raise ValueError("the cache is full")
        rows = super().feed(feeds)
        self.passes.append(feeds)
        for feed in feeds:
            self.cells[feed.sequence] += itertools.islice(self._numbers, len(feed.tokens))
        return rows

    def fork(self, source, target):
        super().fork(source, target)
        self.cells[target] = list(self.cells[source])

    def truncate(self, sequence, length):
        kept = super().truncate(sequence, length)
        del self.cells[sequence][kept:]
        return kept


def roomy(salt=0, **options):
    return CellEngine(salt, **{"cache_size": 4096, "max_sequences": 16} | options)


def favour_a(history, scores):
    scores[0] += len(history) % 3


@st.composite
def models(draw):
    """A function that makes the same small model again, and the engines within it."""
    limits = {
        "recurrent": draw(st.booleans()),
        "context_length": 64,
        "cache_size": draw(st.sampled_from([64, 80, 200, 1000])),
        "max_sequences": draw(st.integers(2, 12)),
        "max_outputs": draw(st.integers(12, 24)),
    }
    kind = draw(st.sampled_from(["single", "single", "fused", "guided"]))

    def make():
        first, second = CellEngine(0, **limits), CellEngine(1, **limits)
        if kind == "guided":
            return lk.fuse([first, first], [2, -1], prompts=[None, [6, 5, 4]]), [first]
        return (first, [first]) if kind == "single" else (lk.fuse([first, second]), [first, second])

    return make


def texts(longest):
    """Many share a start."""
    tails = st.text(LETTERS, min_size=1, max_size=6)
    return st.builds(lambda cut, tail: STORY[:cut] + tail, st.integers(0, longest - 6), tails)


OPTIONS = st.fixed_dictionaries(
    {"seed": st.integers(0, 3), "max_tokens": st.none() | st.integers(0, 20)},
    optional={
        "n": st.integers(1, 5),
        "logprobs": st.integers(0, 2),
        "stop": st.just("ab"),
        "repetition_penalty": st.just(1.3),
        "processors": st.just([favour_a]),
        "draft": st.sampled_from(["lookup", "model"]),
    },
)


def request(prompt, options, drafter):
    if "draft" in options:
        options = options | {"draft_length": 3}
    return lk.Request(prompt, **{k: drafter if v == "model" else v for k, v in options.items()})


def flat(result):
    return [(each, each.logprobs) for each in (result if isinstance(result, list) else [result])]


@seeded
@given(models(), st.lists(st.tuples(texts(24), OPTIONS), min_size=1, max_size=8))
def test_any_mix_gives_each_request_its_text_alone(make, cases):
    (engine, members), drafter = make(), NearEngine(max_sequences=3, cache_size=100)
    requests = [request(*case, drafter) for case in cases]
    for found, (prompt, options) in zip(lk.generate(engine, requests), cases, strict=True):
        plain = {name: value for name, value in options.items() if name not in ("draft", "n")}
        samples = range(options.get("n", 1))
        assert flat(found) == flat(
            [lk.generate(make()[0], prompt, sequence=i, **plain) for i in samples]
        )
    assert not any(each.overflows for each in members)


@seeded
@given(models(), st.data())
def test_requests_that_come_and_go_leave_the_others_alone(make, data):
    engine, members = make()
    scheduler = lk.Scheduler(engine, max_prefill=data.draw(st.integers(1, 30)))
    cases, read, aborted, finished = {}, {}, set(), []

    def step():
        for each in scheduler.step():
            read[each] += each.read().text
            finished.extend([each] if each.finished else [])

    for action in data.draw(st.lists(st.sampled_from("aasssx"), max_size=30)):
        if action == "a":
            case = data.draw(texts(24)), data.draw(st.integers(0, 20))
            stream = scheduler.add(case[0], max_tokens=case[1], seed=1)
            cases[stream], read[stream] = case, ""
        elif action == "x" and (live := [each for each in cases if not each.finished]):
            scheduler.abort(stream := data.draw(st.sampled_from(live)))
            aborted.add(stream)
        else:
            step()
    while scheduler.has_unfinished:
        step()
    assert sorted(finished, key=id) == sorted(cases, key=id)
    for stream, (prompt, count) in cases.items():
        alone, found = lk.generate(make()[0], prompt, max_tokens=count, seed=1), stream.generation
        assert read[stream] == found.text
        if stream in aborted:
            assert found.finish_reason == "interrupted"
            assert alone.tokens[: len(found.tokens)] == found.tokens
        else:
            assert found == alone
    assert not any(each.overflows for each in members)


@seeded
@given(models(), st.lists(st.tuples(texts(20), texts(14)), min_size=1, max_size=10))
def test_scores_with_contexts_equal_those_alone(make, pairs):
    engine, members = make()
    found = lk.score(engine, [text for _, text in pairs], contexts=[each for each, _ in pairs])
    for score, (context, text) in zip(found, pairs, strict=True):
        assert score.nll.tolist() == lk.score(make()[0], text, context).nll.tolist()
    assert not any(each.overflows for each in members)


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_common_prefix_is_evaluated_once(recurrent):
    engine, tails = (
        roomy(recurrent=recurrent),
        ["".join(t) for t in itertools.product("abcde", "fg")],
    )
    lk.generate(engine, [STORY + tail for tail in tails], max_tokens=5)
    assert engine.fed == len(STORY) + len(tails) * (2 + 4)
    assert len(engine.passes) == 1 + 5


def test_a_recurrent_model_keeps_a_checkpoint_for_prompts_that_come_later():
    engine = roomy(recurrent=True, max_sequences=4)
    lk.generate(engine, [STORY + a + b for a in LETTERS for b in LETTERS], max_tokens=3)
    assert engine.fed <= 3 * len(STORY) + 49 * (2 + 2)


def test_scoring_evaluates_each_distinct_prefix_once_in_any_order():
    questions = [a * 4 + b * 5 for a in "ab" for b in LETTERS]
    pairs = [(STORY + question, choice) for choice in ("ag", "bf", "ce") for question in questions]
    engine = roomy(max_sequences=8)
    lk.score(engine, [text for _, text in pairs], contexts=[context for context, _ in pairs])
    # A text's last token is not evaluated.
    assert engine.fed == len(STORY) + 2 * 4 + len(questions) * 5 + len(pairs)


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("context", [None, "ab"])
def test_a_prefix_within_the_texts_is_scored_once(context, recurrent):
    texts = [STORY + tail for tail in ("a", "abc", "abd", "b", "", "gfe", "a")]
    found = lk.score(engine := roomy(max_outputs=10, recurrent=recurrent), texts, context, top=2)
    whole = [(context or "") + text for text in texts]
    assert engine.fed == len({text[:end] for text in whole for end in range(1, len(text))})
    for score, text in zip(found, texts, strict=True):
        alone = lk.score(roomy(), text, context, top=2)
        for name in ("positions", "nll", "ranks", "top_ids"):
            assert getattr(score, name).tolist() == getattr(alone, name).tolist()


def test_a_full_cache_preempts_and_fails_nothing():
    engine, prompts = CellEngine(max_sequences=8), list("abcdef")
    found = lk.generate(engine, prompts, seed=1)
    assert found == [lk.generate(CellEngine(), prompt, seed=1) for prompt in prompts]
    assert {each.finish_reason for each in found} == {"context"}
    assert max(map(len, engine.passes)) == 6
    assert engine.fed > 6 * 63
    assert not engine.overflows


def test_a_long_prompt_does_not_stall_a_text():
    scheduler = lk.Scheduler(roomy(), max_prefill=4)
    short = scheduler.add("ab", max_tokens=20)
    scheduler.step()
    long = scheduler.add(STORY, max_tokens=1)
    assert [scheduler.step() for _ in range(6)] == [[short]] * 5 + [[short, long]]


def test_an_abort_frees_its_slot_in_the_next_step():
    scheduler = lk.Scheduler(roomy(max_sequences=1))
    first, second = scheduler.add("ab"), scheduler.add("cd")
    assert (scheduler.step(), scheduler.num_waiting) == ([first], 1)
    scheduler.abort(first)
    assert scheduler.step() == [first, second]
    with pytest.raises(ValueError, match="this scheduler"):
        lk.Scheduler(roomy()).abort(second)


def poisoned(failure):
    """After "gg", its row is this, or it raises this."""
    engine = roomy()
    row = engine.row

    def poisoned_row(tokens):
        if tokens[:2] != [6, 6] or len(tokens) < 5:
            return row(tokens)
        if isinstance(failure, BaseException):
            raise failure
        return np.full(engine.vocab_size, failure, np.float32)

    engine.row = poisoned_row
    return engine


@pytest.mark.parametrize(("failure", "kind"), [(math.nan, lk.LogitsError), (OSError(), OSError)])
def test_requests_fail_alone(failure, kind):
    def broken(history, scores):
        raise KeyError("processor")

    good = ["ab", "cde"]
    bad = ["gg", "", "a" * 64, None, lk.Request("a", top_p=7), lk.Request("a", processors=[broken])]
    bad += [lk.Request("a", mask=np.ones(3, bool)), lk.Request("a", temprature=1)]
    with pytest.warns(RuntimeWarning, match="8 of 10 prompts failed.*prompt 1"):
        first, *failed, last = lk.generate(
            poisoned(failure), [good[0], *bad, good[1]], seed=1, max_tokens=9
        )
    assert [first, last] == [lk.generate(roomy(), each, seed=1, max_tokens=9) for each in good]
    assert {each.finish_reason for each in failed} == {"error"}
    kinds = [kind, ValueError, ValueError, TypeError, ValueError, KeyError, ValueError, TypeError]
    assert [type(each.error) for each in failed] == kinds
    assert len(failed[0].tokens) == 3
    with pytest.raises(lk.IncompleteError):
        _ = failed[1].parsed


@pytest.mark.parametrize("failure", [math.nan, OSError()])
def test_scores_fail_alone(failure):
    texts, alone = ["abab", "ggabab", "cdcd"], lk.score(roomy(), ["abab", "cdcd"])
    with pytest.raises((OSError, lk.LogitsError)) as caught:
        lk.score(poisoned(failure), texts)
    first, failed, last, empty = lk.score(poisoned(failure), [*texts, ""], errors="mark")
    for found in ([first, last], caught.value.score[::2]):
        assert [each.logprob for each in found] == [each.logprob for each in alone]
    assert math.isnan(failed.logprob + empty.logprob)
    assert (type(failed.error), str(empty.error)) == (caught.type, "text 3 is empty")


def test_a_drafter_that_fails_ends_only_its_request():
    drafted = lk.Request("gg", draft=poisoned(OSError("drafter")), draft_length=2)
    with pytest.warns(RuntimeWarning, match="drafter"):
        failed, other = lk.generate(roomy(), [drafted, "gg"], seed=1, max_tokens=9)
    assert (failed.finish_reason, other.finish_reason) == ("error", "length")


def test_a_drafter_that_cannot_start_ends_only_its_request():
    drafter = roomy()
    drafter.truncate = lambda *_: 1 / 0
    requests = ["ab", lk.Request("ab", draft=None)]
    with pytest.warns(RuntimeWarning, match="1 of 2"):
        failed, other = lk.generate(roomy(), requests, draft=drafter, draft_length=2, max_tokens=5)
    assert (type(failed.error), other.finish_reason) == (ZeroDivisionError, "length")


def test_a_failure_that_costs_the_cache_is_still_found():
    """It lies more than one pass deep, and undoing a pass empties the recurrent member."""
    limits = {"context_length": 2000, "cache_size": 4000}
    second = roomy(1, **limits)
    feed = second.feed

    def failing(feeds):
        if any(len(second.cache[each.sequence]) + len(each.tokens) > 1200 for each in feeds):
            raise MemoryError
        return feed(feeds)

    second.feed = failing
    scheduler = lk.Scheduler(lk.fuse([roomy(recurrent=True, **limits), second]))
    streams = [scheduler.add(prompt, max_tokens=2) for prompt in ("a" * 1300, "b" * 700)]
    for _ in range(20):
        scheduler.step()
    assert [each.generation.finish_reason for each in streams] == ["error", "length"]


def test_ctrl_c_between_the_first_tokens_of_samples_ends_them_all():
    calls = itertools.count()

    def interrupt(history, scores):
        if next(calls) == 1:
            raise KeyboardInterrupt

    scheduler = lk.Scheduler(roomy())
    stream = scheduler.add("abc", n=3, max_tokens=1, processors=[interrupt])
    with pytest.raises(KeyboardInterrupt):
        scheduler.step()
    assert stream.finished


def test_a_fusion_takes_a_member_back_for_later_requests():
    fused = lk.fuse([roomy(1, max_sequences=2), poisoned(math.nan)], fallback=True)
    found = lk.generate(fused, ["gg", "ab", "cd", "ef"], max_tokens=6)
    assert [len(each.fallbacks) for each in found] == [1, 1, 0, 0]


def test_ctrl_c_keeps_every_text_so_far():
    engine, prompts = poisoned(KeyboardInterrupt()), [lk.Request("ab", max_tokens=2), "gg"]
    with pytest.raises(KeyboardInterrupt) as caught:
        lk.generate(engine, prompts + ["cd"] * 400, seed=1)
    done, cut, *_, unstarted = caught.value.generation
    assert len(caught.value.generation) == 402
    assert [len(each.tokens) for each in (done, cut, unstarted)] == [2, 3, 0]
    assert (cut.finish_reason, unstarted.finish_reason) == ("interrupted", "interrupted")


def test_a_scheduler_goes_on_after_another_use_of_its_engine():
    scheduler = lk.Scheduler(engine := roomy(max_sequences=1))
    running, queued = (scheduler.add(prompt, seed=1, max_tokens=5) for prompt in ("ab", "cd"))
    scheduler.step()
    alone = lk.generate(engine, "cd", seed=1, max_tokens=5)
    with pytest.raises(RuntimeError, match="used for something else") as caught:
        scheduler.step()
    assert running.error is caught.value
    assert "".join(queued) == alone.text


def test_threads_read_their_own_streams():
    scheduler, found = lk.Scheduler(roomy()), {}

    def read(prompt):
        found[prompt] = "".join(scheduler.add(prompt, seed=1, max_tokens=40))

    threads = [threading.Thread(target=read, args=[prompt]) for prompt in LETTERS]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    assert found == {p: lk.generate(roomy(), p, seed=1, max_tokens=40).text for p in LETTERS}


def test_forms_of_a_batch():
    engine, options = roomy(), {"seed": 2, "max_tokens": 4}
    expected = [lk.generate(engine, prompt, **options) for prompt in ("ab", "cd")]
    ids = [[0, 1], [2, 3]]
    for form in (["ab", "cd"], ids, np.array(ids), iter(["ab", [2, 3]]), ("ab", lk.Request("cd"))):
        assert lk.generate(engine, form, **options) == expected
    assert lk.generate(engine, ["cd", "ab"], **options) == expected[::-1]
    assert lk.generate(engine, lk.Request("ab", seed=2), seed=9, max_tokens=4) == expected[0]
    first, second = lk.generate(engine, ["ab", lk.Request("cd", n=3)], n=2, **options)
    assert ([first[0], second[0]], len(first), len(second)) == (expected, 2, 3)
    assert len({each.seed for each in lk.generate(engine, ["ab"] * 9, max_tokens=1)}) == 9
    stopped = lk.generate(engine, ["ab", "cd"], stop=iter(LETTERS), vocab_size=7)
    assert [len(each.tokens) for each in stopped] == [1, 1]


def test_progress_counts_finished_prompts():
    calls = []
    lk.generate(roomy(), list("abc"), max_tokens=2, progress=lambda *call: calls.append(call))
    assert calls == [(1, 3), (2, 3), (3, 3)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: lk.generate(e, ["a", "b"], top_p=2), "top_p"),
        (lambda e: lk.generate(e, ["a", "b"], temprature=1), "temprature"),
        (lambda e: lk.generate(e, ["a", "b"], progress="yes"), "progress"),
        (lambda e: lk.generate(e, {"a", "b"}), "got a set"),
        (lambda e: lk.generate(e, "a", n=10**6), "n must be from 1 to 4096"),
        (lambda e: lk.stream(e, lk.Request("a", n=2)), "takes no n"),
        (lambda e: lk.Scheduler(e, max_prefill=0), "max_prefill"),
        (lambda e: lk.score(e, ["ab"], "a", contexts=["a"]), "not both"),
        (lambda e: lk.score(e, "ab", contexts=["a"]), "list of texts"),
        (lambda e: lk.score(e, ["ab", "cd"], contexts="ab"), "got str"),
        (lambda e: lk.score(e, ["ab", "cd"], contexts=["a"]), "1 entries, but there are 2"),
        (lambda e: lk.score(e, ["ab", "cd"], contexts=["a", [99]]), "text 1"),
    ],
)
def test_a_mistake_in_the_call_raises_before_anything_runs(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(engine := roomy())
    assert not engine.fed


def test_results_keep_no_engine_alive():
    engine = roomy()
    alive = weakref.ref(engine)
    gc.disable()
    try:
        found = lk.generate(engine, ["ab", lk.Request("c", draft="lookup")], n=2, max_tokens=3)
        found += lk.score(engine, ["ab", "cd"]) + lk.beam_search(engine, "a", max_tokens=2)
        del engine
        assert alive() is None
    finally:
        gc.enable()
