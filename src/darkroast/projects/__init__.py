"""Preparing a Darknet project: checking its data, deriving its cfg, fitting its anchors."""
