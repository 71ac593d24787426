"""What events and partial matches are worth to a pattern, for a unit that must give some up."""
