"""Tools for moving a network elsewhere: dump, diff and convert."""
