"""The tuned path: precision, convolution kernels and compilation."""
