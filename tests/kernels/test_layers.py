import os
import subprocess
import sys

import pytest

from tests.kernels import layer_cases


@pytest.mark.parametrize("precision", layer_cases.LAYER_BOUNDS)
@pytest.mark.parametrize("name", layer_cases.CASES)
def test_cpu(name, precision):
    layer_cases.check(name, "cpu", precision, threads={"strict": 1, "fp32": 2, "half": 3}[precision])


@pytest.mark.parametrize("name", layer_cases.CASES)
def test_numpy(name):
    layer_cases.check(name, "numpy", "strict")


@pytest.mark.parametrize("isa", ["avx512", "avx2", "neon"])
def test_other_simd_widths(isa):
    from minidet.kernels.cpu.simd.isa import ISA

    if isa == ISA.name:
        pytest.skip("the other tests run at this width")
    tests = [f"tests/kernels/test_{name}.py" for name in ("layers", "pictures", "algorithms")] + [
        "tests/boxes",
        "tests/ops/test_memory_orders.py",
    ]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-x",
        *tests,
        "-k",
        "(cpu or memory_orders) and not strict and not half",
    ]
    done = subprocess.run(command, env={**os.environ, "MINIDET_ISA": isa}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
