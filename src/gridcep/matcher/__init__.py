"""From a pattern to a program, and the compiled machines that run it."""
