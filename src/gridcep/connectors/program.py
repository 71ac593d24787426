"""The earlier name of `connectors.text.read_text`."""

from gridcep.connectors.text import read_text

read_program = read_text
