"""Kaldi's xconfig language: one line for a layer, which expands to components and nodes."""
