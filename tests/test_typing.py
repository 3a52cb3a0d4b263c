"""Type checkers see the settings."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.model  # mypy reads the stubs of torch and llama-cpp-python.
def test_mypy_refuses_a_mistyped_setting():
    from mypy import api

    example = ROOT / "tests" / "typing_examples.py"
    report, _, status = api.run(
        [f"--config-file={ROOT / 'pyproject.toml'}", str(ROOT / "src"), str(example)]
    )
    assert status == 0, report
