"""A day of a small feeder, for `gridcep demo`."""
