"""From the text of an application to its plan."""
