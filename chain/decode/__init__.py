"""Decoding, alignment, scoring and export."""
