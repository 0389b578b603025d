"""Lexicon, topology, tree, transition model, phone LM, supervision and decoding graphs."""
