"""Algorithms on FSTs."""
