"""From audio to a network's input: MFCC, CMVN and i-vectors."""
