"""Drafts in the decoding loop, on engines whose logits are known."""

import itertools

import numpy as np
import pytest
from decoding.hash_engine import BOS, PIECES, HashEngine, MarkovEngine, NamedEngine, NearEngine
from scipy import special, stats

import logitkit as lk
from logitkit.decoding.scheduling import TokenSequence, scheduler
from logitkit.decoding.speculation import lookup, rounds
from logitkit.decoding.speculation.drafter import Proposal

PROMPT = [0, 1, 2, 0, 1]
RULES = ["coupled", "ratio"]
PENALTIES = {
    "repetition_penalty": 1.4,
    "frequency_penalty": 0.3,
    "dry_multiplier": 0.8,
    "dry_breakers": [],
}


def wide(kind=HashEngine, *arguments, **options):
    return kind(*arguments, **{"max_outputs": 32} | options)


def cycling(**options):
    """Greedy, it counts from 0 to 6 over and over."""
    return wide(MarkovEngine, 9 * np.eye(8)[[1, 2, 3, 4, 5, 6, 0, 0]], **options)


def run(engine, prompt=PROMPT, **options):
    return lk.generate(engine, prompt, **{"seed": 3, "vocab_size": 8} | options)


def favour_late_tokens(tokens, scores):
    scores[len(tokens) % 7] += 2


DRAFTERS = {
    "lookup": lambda: "lookup",
    "near": NearEngine,
    "unpadded": lambda: NearEngine(padding=0),
    "recurrent": lambda: NearEngine(recurrent=True, padding=5),
    "short": lambda: NearEngine(context_length=12),
    "fused": lambda: lk.fuse([NearEngine(), HashEngine(7)], [1.1, -0.1]),
}


def guided():
    engine = wide()
    return lk.fuse([engine, wide(HashEngine, 1, recurrent=True)], [1.2, -0.2], prompts=[None, [4]])


TARGETS = {"plain": wide, "recurrent": lambda: wide(recurrent=True), "guided": guided}


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("target", TARGETS)
def test_coupled_text_is_plain_text(target, drafter):
    plain = run(TARGETS[target](), top_p=0.9)
    for length in (None, 0, 1, 4, 16):
        drafted = run(TARGETS[target](), top_p=0.9, draft=DRAFTERS[drafter](), draft_length=length)
        assert drafted == plain
        assert drafted.drafting.identical
        assert drafted.drafting.tokens == len(plain.tokens)
    assert drafted.drafting.accepted
    assert drafted.drafting.rejections
    assert (plain.finish_reason, plain.drafting) == ("context", None)


@pytest.mark.parametrize(
    "settings",
    [
        PENALTIES,
        {"temperature": 0, "no_repeat_ngram_size": 3},
        {"mirostat": 2, "mirostat_tau": 2},
        {"xtc_probability": 0.5, "preset": "llama.cpp", "sequence": 3},
        {"processors": [favour_late_tokens], "logprobs": 2},
        {"logprobs": 2, "final_logprobs": True, "top_k": 3},
        {"mask": np.arange(10) != 2, "logit_bias": {3: 1.0}},
        {"mask": np.uint32([0b1111_0111]), "shared_noise": True},
        {"stop": ["cd", "ga"]},
        {"end_tokens": [4], "min_tokens": 9},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_rejected_tokens_leave_no_trace(settings):
    for seed, drafter in itertools.product(range(3), ["lookup", NearEngine(padding=3)]):
        options = settings | {"seed": seed, "max_tokens": 25, "vocab_size": 8}
        alone, engine = wide(), wide()
        plain = lk.stream(alone, PROMPT, **options)
        drafted = lk.stream(engine, PROMPT, draft=drafter, draft_length=3, **options)
        assert list(drafted) == list(plain)
        assert drafted.generation == plain.generation
        assert drafted.generation.logprobs == plain.generation.logprobs
        assert engine.cache == alone.cache


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("drafter", [cycling, lambda: "lookup"])
@pytest.mark.parametrize(
    ("ending", "reason"),
    [({"end_tokens": [4]}, "end"), ({"stop": "de"}, "stop"), ({"max_tokens": 3}, "length")],
)
def test_the_text_ends_inside_an_accepted_block(rule, drafter, ending, reason):
    engine, prompt = cycling(), [*range(7), 0, 1]
    found = run(
        engine, prompt, temperature=0, draft=drafter(), draft_rule=rule, draft_length=8, **ending
    )
    assert (found.tokens, found.finish_reason) == ([2, 3, 4], reason)
    assert (found.drafting.target_calls, found.drafting.rejections) == (1, 0)
    assert engine.tokens(0) == [*prompt, 2, 3]


@pytest.mark.parametrize("rule", RULES)
def test_the_target_as_its_own_drafter_is_always_right(rule):
    found = run(wide(), draft=wide(), draft_rule=rule, draft_length=4, max_tokens=20, **PENALTIES)
    assert found.drafting == lk.Drafting(rule == "coupled", 16, 16, 0, 4, 20)
    assert (found.drafting.acceptance, found.drafting.tokens_per_call) == (1, 5)


@pytest.mark.parametrize("drafter", DRAFTERS)
@pytest.mark.parametrize("temperature", [0, 1e-300])
def test_a_cold_ratio_rule_is_greedy(drafter, temperature):
    options = {"vocab_size": 6, "max_tokens": 20, **PENALTIES}
    drafts = {"draft": DRAFTERS[drafter](), "draft_rule": "ratio", "draft_length": 3}
    prompt = [0, 7, 1, 6, 2, 7, 0]  # Lookup copies tokens that can never be drawn.
    found = run(guided(), prompt, temperature=temperature, **drafts, **options)
    assert found == run(guided(), prompt, temperature=0, **options)


TARGET_ROWS = np.tile(np.log([0.1, 0.45, 0.45] + [1e-30] * 5), (8, 1))
DRAFT_ROWS = np.tile(np.log([0.6, 0.35, 0.05] + [1e-30] * 5), (8, 1))


def ratio_p_value(draft, seeds):
    """Of all texts of three tokens."""
    engine, counts = wide(MarkovEngine, TARGET_ROWS), np.zeros((3, 3, 3))
    options = {"draft_rule": "ratio", "draft_length": 2, "max_tokens": 3, "temperature": 1.5}
    for seed in range(seeds):
        counts[*run(engine, draft=draft, seed=seed, **options).tokens] += 1
    each = special.softmax(TARGET_ROWS[0, :3] / 1.5)
    expected = seeds * np.einsum("i,j,k", each, each, each)
    return stats.chisquare(counts.ravel(), expected.ravel()).pvalue


@pytest.mark.parametrize("draft", ["lookup", MarkovEngine(DRAFT_ROWS, padding=0)])
def test_the_ratio_rule_gives_the_targets_frequencies(draft):
    assert ratio_p_value(draft, 1500) > 0.001


def test_a_ratio_to_the_wrong_row_is_noticed(monkeypatch):
    def sharpened(*arguments, draft_logits, **options):
        return lk.verify(*arguments, draft_logits=draft_logits * 3, **options)

    monkeypatch.setattr(rounds, "verify", sharpened)
    assert ratio_p_value(MarkovEngine(DRAFT_ROWS), 1500) < 0.001


def test_a_drafter_with_nothing_to_say_is_passed_over():
    found = run(wide(), draft=MarkovEngine(np.full((8, 8), np.nan)), draft_length=3)
    assert (found, found.drafting.proposed) == (run(wide()), 0)


def test_extra_padding_on_either_side():
    def pair():
        return NamedEngine("a"), NamedEngine("a", [*PIECES, b"[PAD8]", b"[PAD9]"])

    for rule, (target, drafter) in itertools.product(RULES, [pair(), pair()[::-1]]):
        options = {"seed": 1, "temperature": 0 if rule == "ratio" else 2}
        found = lk.generate(target, [1], draft=drafter, draft_rule=rule, draft_length=3, **options)
        assert found == lk.generate(target, [1], **options)
        assert found.drafting.accepted
        assert max(found.tokens) == target.vocab_size - 1


def test_lookup_copies_the_longest_match_and_runs_past_the_end():
    def guesses(text, count):
        lookup.Lookup(text).propose(count, proposal := Proposal(TokenSequence([], 0)), None)
        return proposal.tokens

    assert guesses([1, 2, 3, 4, 9, 3, 5, 1, 2, 3], 3) == [4, 9, 3]
    assert guesses([7, 1, 2, 1, 2], 5) == [1, 2, 1, 2, 1]
    assert guesses([1, 2, 3], 5) == guesses([1], 5) == []


def unclocked(engine, size=1000):
    engine.invariant, engine.size = False, size
    return engine


def test_drafts_grow_while_they_win_and_stop_while_they_lose():
    def drafting(engine, draft, **options):
        return run(unclocked(engine), draft=draft, max_tokens=200, **options).drafting

    room = {"context_length": 256}
    assert drafting(cycling(**room), "lookup", temperature=0).tokens_per_call > 5
    assert drafting(wide(**room), "lookup").proposed < 10
    assert drafting(wide(**room), wide(**room)).tokens_per_call > 5
    assert 0 < drafting(wide(**room), wide(HashEngine, 1, **room), temperature=0).proposed < 30
    heavy = unclocked(wide(**room), 500)
    assert (drafting(wide(**room), heavy).proposed, heavy.fed) == (0, 0)


def test_a_recurrent_target_is_spared_its_replays():
    engine = unclocked(wide(recurrent=True, context_length=256))
    found = run(engine, draft=NearEngine(0.5, context_length=256))
    assert found.drafting.rejections == 1


@pytest.mark.parametrize("invariant", [True, False])
@pytest.mark.parametrize("rule", RULES)
def test_the_clock_steers_only_where_it_cannot_change_the_text(rule, invariant, monkeypatch):
    def drafting(seconds):
        engine = wide(invariant=invariant, size=100, context_length=128)
        monkeypatch.setattr(scheduler, "perf_counter", lambda: seconds(engine))
        return run(engine, draft=NearEngine(0.5, context_length=128), draft_rule=rule).drafting

    batches_are_free = drafting(lambda engine: engine.version)
    batches_gain_nothing = drafting(lambda engine: engine.fed)
    assert batches_are_free.identical == (invariant and rule == "coupled")
    if batches_are_free.identical:
        assert batches_are_free.tokens_per_call > 2
        assert batches_gain_nothing.tokens_per_call < 1.2
    else:
        assert batches_are_free == batches_gain_nothing


def test_a_reused_prompt_is_not_fed_again():
    engine, drafter, prompt = wide(), NearEngine(), PROMPT * 4
    options = {"draft": drafter, "draft_length": 1, "max_tokens": 2, "reuse_prompt": True}
    run(engine, prompt, **options)
    for seed in range(5):
        engine.fed = drafter.fed = 0
        found = run(engine, prompt, seed=seed, **options)
        assert found == run(wide(), prompt, seed=seed, max_tokens=2)
        assert max(engine.fed, drafter.fed) <= 3
    run(engine, prompt, max_tokens=1)
    assert engine.fed > len(prompt)


@pytest.mark.parametrize("target", TARGETS)
def test_reuse_with_other_prompts(target):
    engine, prompt = TARGETS[target](), PROMPT
    for n in (None, 3, None, None):
        found = run(engine, prompt, max_tokens=4, n=n, reuse_prompt=True)
        assert found == run(TARGETS[target](), prompt, max_tokens=4, n=n)
        prompt = prompt + (found[0] if n else found).tokens + [BOS]
    for prompt in (PROMPT[:3], [5, 5], [5]):
        assert run(engine, prompt, reuse_prompt=True) == run(TARGETS[target](), prompt)


def test_reuse_after_a_member_was_used_alone():
    member = wide()
    fused = lk.fuse([member, wide(HashEngine, 1)])
    first = run(fused)
    run(member, [4, 4])
    assert run(fused, reuse_prompt=True) == first


def test_a_paused_stream_shares_its_drafter_but_not_its_target():
    target, drafter = wide(), NearEngine()
    options = {"draft": drafter, "draft_length": 3, "vocab_size": 7, "seed": 1}
    chunks = lk.stream(target, PROMPT, **options)
    start = next(chunks)
    run(drafter)
    assert start + "".join(chunks) == "".join(lk.stream(target, PROMPT, **options))
    next(chunks := lk.stream(target, PROMPT, **options))
    run(target)
    with pytest.raises(RuntimeError, match="used for something else"):
        list(chunks)


def test_vocabularies_are_compared_once(monkeypatch):
    engine, drafter = wide(), NearEngine()
    first = run(engine, draft=drafter, draft_length=2)
    monkeypatch.setattr(drafter, "token_bytes", lambda *_, **__: pytest.fail("read again"))
    assert run(engine, draft=drafter, draft_length=2) == first


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft": "a/model"}, 'must be "lookup" or an engine'),
        ({"draft": 3}, 'must be "lookup" or an engine'),
        ({"draft": NamedEngine("odd", PIECES[::-1])}, "odd cannot draft for table: token 0"),
        ({"draft": None, "draft_length": 2}, "need a draft"),
        ({"draft": None, "draft_rule": "ratio"}, "need a draft"),
        ({"draft_rule": "best"}, "draft_rule must be"),
        ({"draft_length": -1}, "from 0 to 16"),
        ({"draft_length": 1.5}, "must be an integer"),
        ({"draft_length": 4}, "at most 4 rows"),
        ({"draft_rule": "ratio", "logprobs": 0}, "takes no logprobs"),
        ({"draft_rule": "ratio", "grammar": 'root ::= "a"'}, "takes no grammar"),
        ({"draft_rule": "ratio", "processors": [print]}, "takes no processors"),
        ({"reuse_prompt": "no"}, "True or False"),
    ],
)
def test_bad_arguments_raise_before_anything_runs(options, message):
    engine = HashEngine()
    with pytest.raises((TypeError, ValueError), match=message):
        run(engine, **{"draft": "lookup"} | options)
    assert engine.version == 0


def test_the_drafter_needs_a_cache_of_its_own():
    one, other = HashEngine(), HashEngine(1)
    fused = lk.fuse([one, other])
    for target, drafter in [(one, one), (fused, other), (one, fused), (lk.fuse([fused]), one)]:
        with pytest.raises(ValueError, match="shares a cache"):
            run(target, draft=drafter)


def test_a_fusion_is_invariant_if_each_member_is():
    one = HashEngine()
    assert lk.fuse([one, HashEngine(1)]).invariant
    assert not lk.fuse([one, HashEngine(invariant=False)]).invariant
    assert lk.fuse([one, one], prompts=[None, [1]]).invariant


def test_a_closed_fusion_has_no_tokens():
    fused = lk.fuse([HashEngine(), HashEngine(1)])
    fused.close()
    with pytest.raises(ValueError, match="closed"):
        fused.tokens(0)
