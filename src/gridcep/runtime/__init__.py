"""The drivers, which hand nodes their events and the time."""
