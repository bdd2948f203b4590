"""Work on a whole network or dataset: evaluating, checking, anchors, deriving a cfg, timing."""
