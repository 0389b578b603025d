"""`chain-train`: its options, defaults and stages."""
