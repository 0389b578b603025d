"""The lexicon and the lang folder."""
