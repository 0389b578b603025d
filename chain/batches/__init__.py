"""Stores of features and numerators, and the minibatches cut from them."""
