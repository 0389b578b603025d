"""Recordings and transcripts, as people keep them, to data folders."""
