"""Sources and sinks that never end: brokers, webhooks, growing files, polled tables."""
