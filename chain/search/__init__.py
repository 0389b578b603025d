"""Beam search and its lattices."""
