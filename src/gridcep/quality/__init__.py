"""Quality policies, monitoring agents and the controller that picks the sensors."""
