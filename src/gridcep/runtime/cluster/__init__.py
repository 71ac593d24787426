"""A deployment on a Ray cluster. Only `ray_fleet`, `lookout`, `local` and `live.taps` know of Ray."""
