"""The built-in methods, with one module per family. `jaxls.smoothing.registry` lists them.

In the formulas, p = softmax(logits), K is the number of unmasked classes, and CE is the cross-entropy to the label.
An option of type `ScalarOrSchedule` is a constant or a function of the optimizer step.
"""
