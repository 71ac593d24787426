"""One node of a saved placement, whose channels to the others go through an MQTT broker."""
