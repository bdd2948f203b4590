"""Making a network small and fast: 8 bits, and fewer channels."""
