"""Boxes: their geometry, decoding, suppression and scoring."""
