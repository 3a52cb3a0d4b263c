"""Calls that mypy must accept, and with an ignore those that it must refuse. They never run."""

import logitkit as lk


def calls(engine: lk.Engine, model: object) -> None:
    lk.Sampler(7, "vllm", temperature=0.8, logit_bias={1: 2.0}, end_tokens=range(3))
    lk.generate(engine, "a", max_tokens=3, banned_sequences=["b"], preset="mlx").text.strip()
    lk.generate(engine, "a", n=2, top_k=None).pop()
    lk.generate(engine, ["a", lk.Request("b", seed=1)], progress=True)[0].text.strip()
    lk.generate(engine, ["a", "b"], n=2)[0].pop()
    lk.Scheduler(engine).add([{"role": "user", "content": "a"}], top_p=0.5).read().text.strip()
    lk.Request("a", temprature=1)  # type: ignore[call-arg]
    lk.Sampler(temprature=1)  # type: ignore[call-arg]
    lk.Sampler(top_k="1")  # type: ignore[arg-type]
    lk.generate(engine, "a", temprature=1)  # type: ignore[call-overload]
    lk.stream(engine, "a", max_new_tokens=1)  # type: ignore[call-arg]
    lk.beam_search(engine, "a", temprature=1)  # type: ignore[call-arg]
    lk.attach(model, dry_multipler=1)  # type: ignore[call-arg]
    lk.for_transformers(temprature=1)  # type: ignore[call-arg]
    lk.for_mlx(temp=1)  # type: ignore[call-arg]
