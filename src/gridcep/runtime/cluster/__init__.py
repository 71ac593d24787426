"""A deployment on a Ray cluster. Only `ray_pool`, `heartbeats`, `local` and `live.taps` know of Ray."""
