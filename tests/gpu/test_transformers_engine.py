"""The transformers Engine on a device."""

import pytest
import torch
from gpu.engines import load, model_on, never_waiting, spoil
from support.tiny_transformers import make_model, make_tokenizer

import logitkit as lk
from logitkit import Feed
from logitkit.kernels import on_device

TOKENS = list(range(20, 61))


def assert_rows(rows, model, texts):
    """They are those of a plain pass over each text."""
    with torch.no_grad():
        plain = [model(torch.tensor([text], device=model.device)).logits[0, -1] for text in texts]
    torch.testing.assert_close(rows.buffers[0], torch.stack(plain), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", {}),
        ("llama", {"attn_implementation": "eager"}),
        ("gpt2", {}),
        ("mistral", {"sliding_window": 12}),
    ],
)
def test_feeds_equal_a_plain_pass_and_never_wait(device, kind, config):
    model = model_on(device, kind, **config)
    engine = load(model, n_batch=16)
    for feeds, ends in [
        ([Feed(0, TOKENS[:30], 2), Feed(1, TOKENS[:3])], [29, 30, 3]),
        ([Feed(0, TOKENS[30:31]), Feed(1, TOKENS[3:4])], [31, 4]),
        ([Feed(1, TOKENS[4:7], 3)], [5, 6, 7]),
        ([Feed(0, TOKENS[31:32])], [32]),
    ]:
        with never_waiting(device):
            rows = engine.feed(feeds)
        assert on_device(rows)
        assert_rows(rows, model, [TOKENS[:end] for end in ends])
    assert len(engine.feed([Feed(0, [5], 0)])) == 0


def test_a_folder_is_loaded_onto_the_device(device, tmp_path):
    make_model().save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    engine = lk.load(tmp_path, engine="transformers", device=str(device), weight_type="bf16")
    (logits,) = engine.feed([Feed(0, TOKENS)]).buffers
    assert (logits.device.type, logits.dtype) == (device.type, torch.bfloat16)


@pytest.fixture
def model(device):
    return model_on(device)


@pytest.fixture(params=[True, False], ids=["captured", "eager"])
def ahead(request, device, model):
    """An engine that has run ahead with the tokens 8 and 9."""
    engine = load(model, cuda_graphs=request.param)
    rows = engine.feed([Feed(0, [4, 5]), Feed(1, [6])])
    tokens, version = torch.tensor([8, 9], device=device), engine.version
    with never_waiting(device):
        assert engine.read_ahead([0, 1], tokens) == [8, 9]
    assert (engine.tokens(0), engine.tokens(1), engine.version) == ([4, 5], [6], version)
    with pytest.raises(ValueError, match="expired"):
        lk.argmax(rows)
    return engine


@pytest.mark.parametrize("ahead", [False], indirect=True)
def test_feeding_the_pending_tokens_runs_no_pass(ahead, model):
    passes = spoil(model, after=99)
    rows = ahead.feed([Feed(0, [8]), Feed(1, [9])])
    assert not passes
    assert (ahead.tokens(0), ahead.tokens(1)) == ([4, 5, 8], [6, 9])
    assert_rows(rows, model, [[4, 5, 8], [6, 9]])
    assert_rows(ahead.feed([Feed(0, [8]), Feed(1, [9])]), model, [[4, 5, 8, 8], [6, 9, 9]])


@pytest.mark.parametrize(
    ("change", "feeds", "texts"),
    [
        (None, [Feed(0, [8]), Feed(1, [7])], [[4, 5, 8], [6, 7]]),
        (None, [Feed(1, [9]), Feed(0, [8])], [[6, 9], [4, 5, 8]]),
        (None, [Feed(1, [9, 3])], [[6, 9, 3]]),
        (None, [Feed(0, [8]), Feed(1, [9])], [[4, 5, 8], [6, 9]]),
        (None, [Feed(2, [3, 3]), Feed(1, [9])], [[3, 3], [6, 9]]),
        (("truncate", 0, 1), [Feed(0, [8]), Feed(1, [9])], [[4, 8], [6, 9]]),
        (("fork", 0, 1), [Feed(0, [8]), Feed(1, [9])], [[4, 5, 8], [4, 5, 9]]),
        (("feed", [Feed(2, [3, 3])]), [Feed(0, [8]), Feed(1, [9])], [[4, 5, 8], [6, 9]]),
    ],
)
def test_what_the_pass_did_not_foresee_is_computed_anew(ahead, model, change, feeds, texts):
    if change:
        getattr(ahead, change[0])(*change[1:])
    assert_rows(ahead.feed(feeds), model, texts)
    assert [ahead.tokens(feed.sequence) for feed in feeds] == texts


@pytest.mark.parametrize("ahead", [False], indirect=True)
def test_ctrl_c_in_a_second_pass_ahead_discards_the_first(ahead, model, device):
    def interrupt(*_):
        raise KeyboardInterrupt

    with model.lm_head.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        ahead.read_ahead([0, 1], torch.tensor([30, 31], device=device))
    ahead.feed([Feed(0, [8]), Feed(1, [9])])
    assert_rows(ahead.feed([Feed(0, [3])]), model, [[4, 5, 8, 3]])


@pytest.mark.parametrize("ahead", [False], indirect=True)
def test_ids_out_of_range_never_reach_the_embedding(ahead, model, device):
    passes = spoil(model, after=99)
    assert ahead.read_ahead([0, 1], torch.tensor([-1, 999], device=device)) == [-1, 999]
    clamped = passes[0].flatten().tolist()
    assert clamped == [0, ahead.vocab_size - 1]
    ahead.feed([Feed(0, clamped[:1]), Feed(1, clamped[1:])])
    assert len(passes) == 2


def test_bad_arguments(ahead, device):
    tokens = torch.tensor([8, 9], device=device)
    for sequences, given, error, cause in [
        ([0, 1], [8, 9], TypeError, "must be a tensor"),
        ([0], tokens, ValueError, r"shape \(1,\)"),
        ([0, 1], tokens.float(), ValueError, "must be int64"),
        ([0, 1], tokens.to("meta"), ValueError, "on meta"),
        ([0, 0], tokens, ValueError, "twice"),
    ]:
        with pytest.raises(error, match=cause):
            ahead.read_ahead(sequences, given)
