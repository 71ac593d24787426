"""A deployment on Ray. Only `ray_pool`, `heartbeats`, `local` and `live.remote_source` import it."""
