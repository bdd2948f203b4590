"""Scoring a network on labelled data, and charting the scores."""
