"""What each kind of stage does with events. No clock, file, socket or thread."""
