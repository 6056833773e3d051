"""Runs the .cu files on the host, behind a stand-in for the little of CuPy that minidet calls."""
