"""Topology files, power grids and placement problems."""
