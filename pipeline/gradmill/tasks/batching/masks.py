"""Segmentation masks: a class for each pixel."""

from typing import Any

import numpy as np

from gradmill.spec import IGNORED

VOID = 255  # by convention, a pixel that does not count


def class_indices(mask: Any, processor: Any) -> np.ndarray:
    """A segmentation model's image processor resizes and renumbers the mask, as it did in training."""
    if len(mask.getbands()) != 1:
        raise ValueError(f"holds a mask in {mask.mode} colours, and needs one class index for each pixel")
    if processor is None:
        return np.asarray(mask).astype(np.int64)
    return np.asarray(processor(mask.convert("RGB"), segmentation_maps=mask, return_tensors="pt")["labels"][0])


def without_void(labels: np.ndarray) -> np.ndarray:
    """`labels` has the samples on its first axis. Only maps, of two axes or more, have void pixels."""
    if labels.ndim < 3 or labels.dtype.kind == "b":
        return labels
    return np.where(labels == VOID, np.int64(IGNORED), labels)
