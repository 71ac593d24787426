"""Readers of what earlier releases stored. Nothing else knows those formats."""
