"""Device-specific kernels for convolution, pooling and batch norm."""
