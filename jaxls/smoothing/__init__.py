"""The smoothing library, which depends on JAX and does not import the trainer."""
