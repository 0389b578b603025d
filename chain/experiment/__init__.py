"""The experiment folder's format."""
