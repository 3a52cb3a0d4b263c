"""`logitkit gate`."""

import json

import pytest
from decoding.test_gate_engines import Model

from logitkit.cli import main, models


@pytest.fixture
def run(capfd):
    def run(*arguments):
        capfd.readouterr()
        try:
            status = main(["gate", *map(str, arguments)])
        except SystemExit as error:
            status = error.code
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def fakes(monkeypatch):
    engines = {"target": Model(), "twin": Model(), "draft": Model(1), "shaky": Model(wobble=3)}
    monkeypatch.setattr(models, "load", lambda name, **options: engines[name])
    return engines


def test_the_real_model_passes_with_lookup(run, smol_gguf):
    status, out, _ = run(smol_gguf, "--draft", "lookup", "same", "--max-tokens", 12)
    assert "batch invariance: turned on, and measured: it holds" in out
    assert "same: pass" in out
    assert status == 0


def test_json_and_progress(run, fakes):
    options = ["--prompt-ids", "0,1,2", "--seeds", 400, "--positions", 3, "--top-k", 5]
    status, out, err = run("target", "--draft", "draft", "--json", "--progress", *options)
    report = json.loads(out)
    assert (status, report["verdict"], report["prompt"]) == (0, "pass", [0, 1, 2])
    assert list(report["checks"]) == ["t0", "tiny", "same", "hist"]
    first, _, _ = report["checks"]["hist"]["positions"]
    assert first["support"] == first["degrees_of_freedom"] + 1 == 5
    assert first["statistic"] < first["bound"]
    assert "hist" in err


@pytest.mark.parametrize(
    ("target", "draft", "status", "words"),
    [
        ("target", "draft", 0, "gate: pass"),
        ("shaky", "draft", 1, "own logits for the failing text differed"),
        ("target", "twin", 3, "never rejected"),
    ],
)
def test_exit_status(run, fakes, target, draft, status, words):
    result = run(target, "t0", "--draft", draft, "--prompt", "abc")
    assert (result[0], result[2]) == (status, "")
    assert words in result[1]


@pytest.mark.parametrize(
    ("flags", "words"), [([], "turned on, but it does not hold"), (["--no-invariant"], "off")]
)
def test_it_says_when_invariance_is_missing(run, fakes, flags, words):
    fakes["target"].invariant = False
    _, out, _ = run("target", "--draft", "draft", "t0", "--prompt", "abc", *flags)
    assert f"batch invariance: {words}, so" in out


def test_a_fusion_as_the_target(run, fakes):
    status, out, _ = run("target", "-m", "draft", "--draft", "twin", "same", "--prompt-ids", "0 1")
    assert (status, out.splitlines()[-1]) == (0, "gate: pass")


def test_ctrl_c_keeps_the_finished_tests_and_gives_no_verdict(run, fakes):
    target, feed = fakes["target"], fakes["target"].feed

    def interrupted(feeds):
        if target.fed > 3000:
            raise KeyboardInterrupt
        return feed(feeds)

    target.feed = interrupted
    status, out, _ = run("target", "--draft", "draft", "--prompt", "abc", "--json")
    report = json.loads(out)
    assert (status, report["verdict"], len(report["checks"])) == (130, None, 3)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 2, "--draft"),
        (["--draft", "lookup", "t1"], 2, "invalid choice"),
        (["--draft", "lookup", "--prompt-ids", "1,x"], 2, "expected ids"),
        (["--draft", "lookup", "--prompt-ids", "1", "--prompt", "a"], 2, "not allowed"),
        (["--draft", "lookup", "same", "--rule", "ratio"], 1, "coupled rule"),
        (["--draft", "lookup", "--draft-length", 0], 1, "draft_length"),
        (["--draft", "lookup", "t0", "--seeds", 9], 1, "only to hist"),
    ],
)
def test_mistakes_are_reported_before_a_model_loads(run, fakes, arguments, status, words):
    result = run("no such model", *arguments)
    assert result[:2] == (status, "")
    assert words in result[2]
    assert result[2].count("\n") == 1
