"""The training page's step, on a tiny model."""

import pytest
import torch
from support.manual import ROOT, examples
from support.tiny_transformers import make_model, make_tokenizer

import logitkit as lk

pytestmark = pytest.mark.model

PROMPT = [5, 9, 7]


@pytest.fixture
def page():
    exec(examples(ROOT / "docs" / "training.md")[1], names := {})
    return names


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_logprobs_are_the_rollouts_and_gradients_are_torchs(page, family):
    model = make_model(family)
    engine, cuts = lk.load(model, tokenizer=make_tokenizer()), {"top_p": 0.8, "min_p": 0.3}
    options = {"n": 3, "max_tokens": 5, "seed": 1, "temperature": page["TEMPERATURE"], "top_k": 30}
    rollouts = lk.generate(engine, PROMPT, max_support=30, **options, **cuts)
    plain = lk.generate(engine, PROMPT, **options, **cuts)
    assert [each.tokens for each in rollouts] == [each.tokens for each in plain]
    wanted = []
    for each in rollouts:
        rows = model(torch.tensor([PROMPT + each.tokens])).logits[0, len(PROMPT) - 1 : -1]
        for row, token, ids in zip(rows, each.tokens, each.support, strict=True):
            wanted.append((row[ids] / page["TEMPERATURE"]).log_softmax(0)[ids.index(token)])
    found = page["logprobs"](model, lk.Head(model), rollouts)
    reported = [step.logprob for each in rollouts for step in each.logprobs]
    assert found.tolist() == pytest.approx(reported, abs=1e-4)
    ours, theirs = (torch.autograd.grad(sum(x), model.parameters()) for x in (found, wanted))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)
    with pytest.raises(ValueError, match="than max_support"):
        lk.generate(engine, PROMPT, max_support=2, max_tokens=3, temperature=50)


def test_the_reward_rises(page):
    model = make_model("qwen2")
    engine, head = lk.load(model, tokenizer=make_tokenizer()), lk.Head(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)

    def reward(rollout):
        return sum(token % 4 == 0 for token in rollout.tokens) / 6

    step = page["grpo_step"]
    rewards = [step(model, engine, head, optimizer, PROMPT, reward, seed) for seed in range(25)]
    assert sum(rewards[-5:]) / 5 > sum(rewards[:3]) / 3 + 0.25


def test_a_models_head_trains_its_norm():
    model = make_model("gemma2")
    hidden = torch.randn(3, model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    logits = model.lm_head(model.model.norm(hidden)) / (cap := model.config.final_logit_softcapping)
    plain = torch.nn.functional.cross_entropy(logits.tanh() * cap, torch.tensor(PROMPT))
    losses, leaves = (
        (lk.Head(model).nll(hidden, PROMPT).mean(), plain),
        [model.model.norm.weight, model.lm_head.weight],
    )
    torch.testing.assert_close(
        *(torch.autograd.grad(x, leaves) for x in losses), atol=1e-4, rtol=1e-4
    )
