"""Pronunciations from spelling."""
