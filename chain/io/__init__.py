"""Kaldi streams, tables and specifiers; FSTs and lattices as flat arrays."""
