"""Anomalies, learnt from good images alone."""
