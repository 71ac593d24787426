"""A Ray cluster as some of the nodes of a placement whose others are small devices."""
