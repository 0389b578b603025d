"""The HTML report of one or more experiments."""
