"""The kernels, each beside the code that divides its work. None names an instruction set."""
