"""The live server: time on live streams, recovery, outputs and rule changes, around any engine."""
