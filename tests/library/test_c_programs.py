"""C and C++ programs, built against the installed package and llama-cpp-python's llama.cpp."""

import re
import subprocess
from pathlib import Path

import cmake
import llama_cpp
import pytest

import logitkit as lk

pytestmark = pytest.mark.model

ROOT = Path(__file__).parents[2]
LLAMA = Path(llama_cpp.__file__).parents[1]
PROMPT = "Once upon a time, in a small village,"
STRICT = "-Wall -Wextra -Werror"


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compile_and_run(source, folder, *flags):
    program = folder / "program"
    library = [f"-I{lk.get_include()}", lk.get_library(), "-lm", "-pthread"]
    run("cc", *STRICT.split(), source, *library, *flags, "-o", program)
    return run(program)


@pytest.mark.parametrize("way", ["find_package", "add_subdirectory"])
def test_the_examples_give_pythons_tokens(way, engine, smol_gguf, tmp_path):
    where = f"-Dlogitkit_DIR={Path(lk.get_library()).parent}/cmake/logitkit"
    where = where if way == "find_package" else f"-DLOGITKIT_SOURCE_DIR={ROOT}"
    flags = [where, f"-DCMAKE_PREFIX_PATH={LLAMA}", f"-DCMAKE_CXX_FLAGS={STRICT}"]
    flags.append(f"-DCMAKE_C_FLAGS={STRICT} -ffast-math")  # which must not reach the library
    program = Path(cmake.CMAKE_BIN_DIR) / "cmake"
    run(program, "-S", ROOT / "csrc/examples", "-B", tmp_path, *flags)
    run(program, "--build", tmp_path, "--parallel", 2)
    settings = {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.1, "dry_multiplier": 0.8}
    wanted = lk.generate(engine, PROMPT, seed=2**63, max_tokens=30, dry_breakers=[], **settings)
    for example in "direct", "chain":
        printed = run(tmp_path / example, smol_gguf, PROMPT, 2**63, 30)
        assert list(map(int, printed.split())) == wanted.tokens


def test_the_adapter(tmp_path):
    llama = ["-isystem", LLAMA / "include", f"-L{LLAMA}/lib", f"-Wl,-rpath,{LLAMA}/lib", "-lllama"]
    compile_and_run(Path(__file__).with_name("adapter.c"), tmp_path, *llama)


def test_the_manuals_program(tmp_path):
    source = re.search(r"```c\n(.*?)```", (ROOT / "docs/c.md").read_text(), re.DOTALL)[1]
    (tmp_path / "main.c").write_text(source)
    sampler = lk.Sampler(42, top_p=0.9, repetition_penalty=1.2)
    wanted = [sampler.sample([1, 2.5, 0.25, 2]) for _ in range(8)]
    assert list(map(int, compile_and_run(tmp_path / "main.c", tmp_path).split())) == wanted


def test_a_row_that_changes_during_a_call_is_refused(tmp_path):
    assert compile_and_run(ROOT / "tests" / "c" / "test_changed_rows.c", tmp_path) == ""
