"""`op.check_grad`: the kernel's gradient against differences of the float64 reference."""
