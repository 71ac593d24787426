"""Events, types, expressions, requirements, topologies and errors: the words every layer shares."""
