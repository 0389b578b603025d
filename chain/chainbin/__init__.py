"""The logic of the programs that have Kaldi's names."""
