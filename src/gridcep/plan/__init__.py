"""An application as a frozen graph of stages."""
