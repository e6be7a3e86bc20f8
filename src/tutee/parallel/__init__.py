"""Ranks, and the plans that say where and in what order a method's passes run."""
