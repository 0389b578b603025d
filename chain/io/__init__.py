"""Kaldi's streams, tables and specifiers; FSTs as flat arrays."""
