import pytest
from support.heads import tiny_tiles


@pytest.fixture
def small_tiles():
    with tiny_tiles():
        yield
