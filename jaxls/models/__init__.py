"""Flax NNX classifiers. `jaxls.models.registry` lists the model families that `--model` selects."""
