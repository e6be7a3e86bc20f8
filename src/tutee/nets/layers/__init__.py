"""Layers and kernels that several networks share."""
