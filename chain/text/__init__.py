"""Words as text, and their error rate."""
