"""Work on whole batches: expressions, keys, calendars and accumulators."""
