"""The tree and the transition model."""
