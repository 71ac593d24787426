"""Decides on which node each operator runs."""
