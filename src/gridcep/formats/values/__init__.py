"""Values as they come from outside, brought to the types of the language."""
