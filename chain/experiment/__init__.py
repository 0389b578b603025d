"""The folder of a model, whether ours, Kaldi's or Vosk's."""
