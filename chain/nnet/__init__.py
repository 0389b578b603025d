"""The nnet3 graph: components, descriptors, xconfig, compiler, executor and update."""
