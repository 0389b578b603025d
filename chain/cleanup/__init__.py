"""Cutting long recordings, and setting wrong transcripts aside."""
