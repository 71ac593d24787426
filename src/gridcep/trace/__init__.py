"""Why a query did or did not fire, worked out from a replay of its input."""
