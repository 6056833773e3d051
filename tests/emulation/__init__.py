"""Test-only stand-ins for hardware: CUDA on the host behind a stand-in for CuPy, and AMX through its traps."""
