"""The specification: each operation in plain NumPy, in the precision of its input."""
