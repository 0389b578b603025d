"""Data folders: checking them, augmenting them and computing their features."""
