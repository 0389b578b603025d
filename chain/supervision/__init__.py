"""The graphs of the objective: numerators and den.fst."""
