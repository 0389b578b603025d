"""Data folders, features, i-vectors, augmentation, examples and batching."""
