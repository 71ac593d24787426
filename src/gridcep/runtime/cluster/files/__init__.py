"""A deployment that reads its files to the end, each on the node that has it."""
