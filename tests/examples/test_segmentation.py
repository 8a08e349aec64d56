import numpy as np

from examples import segmentation


def test_train_model_with_unlabeled_pixels_learns_which_classes_look_alike():
    soft_labels = np.asarray(segmentation.train_model())
    assert (np.diagonal(soft_labels) > 0.6).all()
    assert soft_labels[1, 2] > 1.5 * soft_labels[1, 0]
    assert soft_labels[2, 1] > 1.5 * soft_labels[2, 0]
