"""Results and rejected rows on their way out."""
