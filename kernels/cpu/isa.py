"""An instruction set is a row of data, chosen by feature flags or forced with MINIDET_ISA."""

import ctypes
import os
import sys
from dataclasses import dataclass
from functools import cache

import numba
from numba.core.codegen import get_host_cpu_features


@dataclass(frozen=True)
class Isa:
    name: str
    flag: str
    lanes: int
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
FEATURES: list[str] = (vars(numba.config)["CPU_FEATURES"] or get_host_cpu_features()).split(",")  # type: ignore[no-untyped-call]


def _choose() -> Isa:
    """LLVM splits vectors that are too wide for the machine, so every width runs anywhere."""
    forced = os.environ.get("MINIDET_ISA")
    for isa in ISAS:
        if isa.name == forced if forced else isa.flag in [*FEATURES, ""]:
            return isa
    raise SystemExit(f"MINIDET_ISA is {forced!r}; choose from {', '.join(isa.name for isa in ISAS)}")


ISA = _choose()
LANES = ISA.lanes
HAS_BFLOAT16 = LANES == 16 and "+avx512bf16" in FEATURES


@cache
def may_use_tiles() -> bool:
    """Linux keeps AMX's registers off until a process asks, with arch_prctl(ARCH_REQ_XCOMP_PERM, XTILEDATA)."""
    present = ISA.name == "amx" and ISA.flag in FEATURES and HAS_BFLOAT16
    return present and sys.platform == "linux" and not ctypes.CDLL(None).syscall(158, 0x1023, 18)
