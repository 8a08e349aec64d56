"""The dataset readers for `--dataset`. registry.py lists them."""
