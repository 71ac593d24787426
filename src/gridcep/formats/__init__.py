"""Bytes to batches and back, for files and live inputs alike. Nothing here opens a file or a socket."""
