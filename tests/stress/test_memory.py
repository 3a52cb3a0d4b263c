"""Memory stays flat, but for a Sampler's history."""

import os

import pytest

pytestmark = pytest.mark.model

DRAWS = int(os.environ.get("LOGITKIT_DRAWS", 10**6))
MEGABYTE = 2**20


def test_many_draws(script):
    grown = script("growth.py", "draws", DRAWS, 8)
    assert grown["sample"] < MEGABYTE
    assert grown["texts"] < MEGABYTE
    assert 3.5 < grown["history"] / DRAWS < 4.5


def test_tensors_and_errors_leave_nothing_behind(script):
    """One input kept in each call would come to 4 MB at least."""
    grown = script("growth.py", "errors", 500, 2**13)
    assert {name: size for name, size in grown.items() if size > 2 * MEGABYTE} == {}
