"""The nnet3 components as host data: parameters, statistics, settings and their form in a model file."""
