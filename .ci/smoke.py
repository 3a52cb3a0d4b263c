"""The main job of an installed logitkit, in an environment that has NumPy and no extra."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import logitkit as lk

ROOT = Path(__file__).parents[1]


def run(*command, status=0):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done
    return done.stdout + done.stderr


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)[1]


def check_the_package():
    package = Path(lk.__file__).parent
    assert package.is_relative_to(sys.prefix), package
    source = ROOT / "src/logitkit"
    for pattern in "*.py", "*.pyi", "*.typed":
        wanted = {path.relative_to(source) for path in source.rglob(pattern)}
        found = {path.relative_to(package) for path in package.rglob(pattern)}
        assert found == wanted, found ^ wanted
    for name in lk.__all__:
        getattr(lk, name)


def check_the_readme():
    names = {}
    exec(example("README.md", "python"), names)
    assert names["ids"][:, 0].tolist() == names["logits"].argmax(-1).tolist()


def check_stored_seeds():
    for case in json.loads((ROOT / "tests/kernels/vectors.json").read_text())["draws"]:
        rows = np.tile(np.float32(np.arange(case["vocab"]) * 7919 % 1009 / 64 - 8), (8, 1))
        tokens = lk.sample(rows, seed=1234, sequence=3, step=range(8), **case["settings"])
        assert tokens.tolist() == case["tokens"], case


def check_c_and_the_sampler():
    assert Path(lk.get_library()).with_name("cmake").joinpath("logitkit").is_dir()
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "main.c"), Path(folder, "main")
        source.write_text(example("docs/c.md", "c"))
        run(
            "cc", source, "-I", lk.get_include(), lk.get_library(), "-lm", "-pthread", "-o", program
        )
        tokens = list(map(int, run(program).split()))
    for kind in lk.Sampler, lk.reference.Sampler:
        sampler = kind(42, top_p=0.9, repetition_penalty=1.2)
        assert [sampler.sample(np.float32([1, 2.5, 0.25, 2])) for _ in range(8)] == tokens


def check_the_command():
    command = Path(sys.executable).with_name("logitkit")
    assert "generate" in run(command, "--help")
    for extra, *arguments in [
        ("llama", "generate", "Hi"),
        ("transformers", "generate", "Hi", "--engine", "transformers"),
        ("server", "serve", "--port", "0"),
    ]:
        message = run(command, *arguments, status=1)
        assert re.fullmatch(rf"logitkit: error: .*pip install .*\[{extra}\].*\n", message), message


def check_missing_extras():
    for extra, use in [
        ("llama", lambda: lk.load("model.gguf")),
        ("transformers", lk.for_transformers),
        ("mlx", lk.for_mlx),
        ("distributed", lambda: lk.distributed),
    ]:
        np.testing.assert_raises_regex(ModuleNotFoundError, rf"pip install .*\[{extra}\]", use)


check_the_package()
check_the_readme()
check_stored_seeds()
check_c_and_the_sampler()
check_the_command()
check_missing_extras()
print(f"logitkit works on Python {sys.version.split()[0]}, NumPy {np.__version__}, {lk.isa()}")
