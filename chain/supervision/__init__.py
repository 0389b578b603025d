"""What training is told: alignments, numerators and den.fst."""
