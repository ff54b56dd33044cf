"""Lowering: passes that replace torch's convolutions, poolings and norms by our kernels, in whichever layer."""
