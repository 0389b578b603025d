"""Kaldi's training examples."""
