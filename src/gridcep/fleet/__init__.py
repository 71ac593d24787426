"""Time on a live stream: each device's own, and the fleet's, which follows the bulk of them."""
