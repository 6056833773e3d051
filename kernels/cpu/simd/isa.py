"""An instruction set is a row of data, chosen by feature flags or forced with MINIDET_ISA."""

import ctypes
import os
import sys
from functools import cache

from llvmlite import binding

from minidet.kernels.records import record


@record
class Isa:
    name: str
    flag: str  # LLVM's name for the feature that it needs
    lanes: int  # floats in a vector
    registers: int

    @property
    def columns(self) -> int:
        """Vectors across the widest register tile."""
        return self.registers // 8

    def rows(self, columns: int) -> int:
        """Rows of sums that fit beside one row of weights and one broadcast input."""
        return min(8, (self.registers - columns - 1) // columns)


ISAS = (
    Isa("amx", "+amx-bf16", 16, 32),
    Isa("avx512", "+avx512f", 16, 32),
    Isa("avx2", "+avx2", 8, 16),
    Isa("neon", "", 4, 32),
)


def _features() -> list[str]:
    """Those that Numba compiles for, found without the time that importing it takes."""
    features: list[str] = (os.environ.get("NUMBA_CPU_FEATURES") or binding.get_host_cpu_features().flatten()).split(",")
    return [flag for flag in features if "avx" not in flag or os.environ.get("NUMBA_ENABLE_AVX") != "0"]


def _choose() -> Isa:
    """LLVM splits vectors that are too wide for the machine, so every width runs anywhere."""
    if not (forced := os.environ.get("MINIDET_ISA")):
        return next(isa for isa in ISAS if isa.flag in FEATURES or not isa.flag)
    by_name = {isa.name: isa for isa in ISAS}
    if forced not in by_name:
        raise ValueError(f"MINIDET_ISA is {forced!r}; choose from {', '.join(by_name)}")
    return by_name[forced]


FEATURES = _features()
ISA = _choose()
LANES = ISA.lanes
HAS_BFLOAT16 = LANES == 16 and "+avx512bf16" in FEATURES
HAS_FLOAT16 = "+f16c" in FEATURES or "+fp-armv8" in FEATURES  # for conversions
# AMD's Zen cores, of which clzero is a mark, add beside their multiply-adds. Those with AVX-512 can feed both at once.
HAS_SPARE_ADDERS = "+clzero" in FEATURES and "+avx512f" in FEATURES


@cache
def has_amx() -> bool:
    """Linux keeps AMX's registers off until a process asks, with arch_prctl(ARCH_REQ_XCOMP_PERM, XTILEDATA)."""
    present = ISA.name == "amx" and ISA.flag in FEATURES and HAS_BFLOAT16
    return present and sys.platform == "linux" and not ctypes.CDLL(None).syscall(158, 0x1023, 18)
