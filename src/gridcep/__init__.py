"""Complex event processing for smart grids and IoT, with quality of service."""
