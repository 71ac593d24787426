"""A deployment on a Ray cluster. Only `ray_fleet`, `lookout`, `local` and `taps` know of Ray."""
