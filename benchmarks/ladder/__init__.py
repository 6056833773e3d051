"""From a plain convolution loop to the shipped one. docs/kernels.md is the guide."""
