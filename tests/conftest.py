import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """Third-party weights and photographs, which the repository does not hold."""
    if not os.environ.get("MINIDET_TEST_DATA"):
        pytest.skip("MINIDET_TEST_DATA is not set")
    return Path(os.environ["MINIDET_TEST_DATA"]).resolve()
