"""Scores, comparisons and their intervals, the solver, and the probes. All of it works on arrays."""
