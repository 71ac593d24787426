"""Events in and out: files, brokers and HTTP."""
