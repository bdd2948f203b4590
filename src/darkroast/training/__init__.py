"""The public `Solver`, which wires a definition, its data and the loop together, and the demo."""
