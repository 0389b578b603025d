"""Stands in for the `cuda` namespace package."""
