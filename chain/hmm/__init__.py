"""The HMMs of phones: the tree, the transition model and Gaussian mixtures."""
