"""Models that think first, played by a scripted engine."""

import pytest
from support.scripted import TEMPLATE, THINK, ScriptedEngine

import logitkit as lk

CHAT = [{"role": "user", "content": "Why <think>?"}]
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
MODELS = {
    "qwen": ("<think>\n{}\n</think>\n\n{}", {"visible": THINK}),
    "mistral": ("[THINK]{}[/THINK]{}", {"special": ["[THINK]", "[/THINK]"]}),
    "gemma": ("<|channel>thought\n{}<channel|>{}", {"visible": ["<|channel>", "<channel|>"]}),
    "gpt-oss": (
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}",
        {"visible": HARMONY},
    ),
}


def model(name, thought="Hm, no.", answer="yes"):
    form, vocabulary = MODELS[name]
    return ScriptedEngine(form.format(thought, answer), **vocabulary)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "options", [{}, {"stop": "no"}, {"choices": ["yes", "no"]}, {"reasoning_budget": 50}], ids=str
)
def test_the_thought_is_apart_from_the_answer(name, options):
    engine = model(name)
    chunks = lk.stream(engine, CHAT, seed=0, **options)
    assert "".join(chunks) == "yes"
    for result in (chunks.generation, lk.beam_search(engine, CHAT, 1, **options)[0]):
        assert (result.reasoning, result.text, result.finish_reason) == ("Hm, no.", "yes", "end")
    deltas = list(lk.stream(engine, CHAT, seed=0, **options).with_reasoning())
    assert ["".join(part).strip() for part in zip(*deltas, strict=True)] == ["Hm, no.", "yes"]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("budget", [0, 1, 5])
@pytest.mark.parametrize(
    "more", [{}, {"logprobs": 0}, {"draft": "lookup", "draft_length": 4}], ids=str
)
def test_a_budget_closes_the_thought(name, budget, more):
    engine = model(name, "z" * 100)
    result = lk.generate(engine, CHAT, reasoning_budget=budget, regex="[0-9]", seed=0, **more)
    newline = name == "qwen"
    assert (result.reasoning or "") == "z" * (budget - newline)
    assert result.parsed.isdigit()


def test_a_budget_without_a_constraint():
    def script(reply):
        return (
            "<think>" if not reply else "z" if "</think>" not in reply else "!</s>"["!" in reply :]
        )

    result = lk.generate(ScriptedEngine(script, visible=THINK), CHAT, reasoning_budget=3)
    assert (result.reasoning, result.text) == ("zzz", "!")


def test_a_constrained_text_cannot_end_in_its_thought():
    result = lk.generate(
        ScriptedEngine("<think>a", visible=THINK), CHAT, regex="b", reasoning_budget=9, seed=0
    )
    assert result.parsed == "b"


def test_a_template_that_opens_or_closes_the_thought():
    def answer(script, kwargs, **options):
        engine = ScriptedEngine(script, visible=THINK)
        result = lk.generate(engine, CHAT, chat_template_kwargs=kwargs, seed=0, **options)
        return result.reasoning, result.text

    assert answer("a</think>\n\nb", {"opened": True}, regex="b") == ("a", "b")
    assert answer("<think>", {"enable_thinking": False}, regex="b") == (None, "b")
    assert answer("plain", None) == (None, "plain")
    assert answer("<think>unfinished", None, max_tokens=3) == ("un", "")


@pytest.mark.parametrize(
    ("start", "parts"), [("<think>So", ("a", "b")), ("<think>So</think>It", (None, "a</think>b"))]
)
def test_continuing_a_message(start, parts):
    engine, chat = (
        ScriptedEngine("a</think>b", visible=THINK),
        [*CHAT, {"role": "assistant", "content": start}],
    )
    result = lk.generate(engine, chat, continue_final_message=True, seed=0)
    assert (result.reasoning, result.text) == parts
    assert engine.detokenize(result.prompt_tokens).endswith(f"assistant\n{start}")


def test_a_plain_text_is_left_whole():
    engine = ScriptedEngine(lambda text: "<think>", visible=THINK)
    assert lk.generate(engine, "x", max_tokens=1).text == "<think>"


def test_a_budget_that_could_have_no_effect_raises():
    for engine, prompt in ((model("qwen"), "a text"), (ScriptedEngine(template=TEMPLATE), CHAT)):
        with pytest.raises(ValueError, match="reasoning_budget needs"):
            lk.generate(engine, prompt, reasoning_budget=1)
    with pytest.raises(ValueError, match="reasoning_budget must be at least 0"):
        lk.generate(model("qwen"), CHAT, reasoning_budget=-1)
