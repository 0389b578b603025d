"""`chain-build`: all the steps from recordings to a model for Vosk."""
