"""Finds saved state again after the rules, or gridcep itself, have changed."""
