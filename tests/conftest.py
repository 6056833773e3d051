import os
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # test processes run side by side, and idle OpenMP threads spin
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """Third-party weights and photographs, which the repository does not hold."""
    if not os.environ.get("MINIDET_TEST_DATA"):
        pytest.skip("MINIDET_TEST_DATA is not set")
    return Path(os.environ["MINIDET_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A YOLO data set of bright squares and discs."""
    root, random = tmp_path_factory.mktemp("shapes"), np.random.default_rng(0)
    for folder in ("images", "labels"):
        (root / folder).mkdir()
    for index in range(12):
        picture, (x, y), r = np.full((96, 96, 3), 30, np.uint8), random.integers(32, 64, 2).tolist(), 12 + index
        if index % 2:
            cv2.circle(picture, (x, y), r, (60, 60, 255), -1)
        else:
            picture[y - r : y + r, x - r : x + r] = (255, 200, 60)
        cv2.imwrite(str(root / f"images/{index}.png"), picture)
        (root / f"labels/{index}.txt").write_text(f"{index % 2} {x / 96} {y / 96} {r / 48} {r / 48}\n")
    (root / "data.yaml").write_text("train: images\nval: images\nnames: [square, disc]\n")
    return root / "data.yaml"
