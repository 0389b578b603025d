"""The nnet3 network: its graph, its compiler and its update."""
