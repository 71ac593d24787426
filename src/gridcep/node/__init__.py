"""Units with their queues, and the scheduler that serves them. No clock, file, socket or thread."""
