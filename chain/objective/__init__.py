"""The LF-MMI objective: denominator, numerators and their kernels."""
