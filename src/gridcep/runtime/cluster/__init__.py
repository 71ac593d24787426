"""A deployment on a Ray cluster. Only `ray_fleet`, `local` and `taps` know of Ray."""
