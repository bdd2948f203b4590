"""Reading, fitting and drawing pictures."""
