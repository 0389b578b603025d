"""Timings against Kaldi and against the limits of the hardware. `python -m benchmarks --help` starts here."""
