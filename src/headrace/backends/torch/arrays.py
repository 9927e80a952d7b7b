"""From NumPy to a device."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from headrace.checkpoint.tensors import BFLOAT16


def as_tensor(array: NDArray[Any]) -> torch.Tensor:
    array = np.require(array, requirements=["C", "W"])
    return (
        torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        if array.dtype == BFLOAT16
        else torch.from_numpy(array)
    )


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return as_tensor(np.empty(0, dtype)).dtype


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """Without waiting for the work that the device has queued."""
    tensor = as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
