"""`load`, and the `Network` that users hold."""
