"""A device without memory, on which anything that would wait for a GPU's values fails."""

import numpy as np
import torch

from lorafleet.kernels.triton.device import Device


class Meta(Device):
    place = torch.device("meta")
    fast_dtype = torch.bfloat16

    def __init__(self):
        self.launches, self.downloads = [], 0

    def launch(self, kernel, grid, *arguments, **named):
        tensors = [each for each in (*arguments, *named.values()) if torch.is_tensor(each)]
        assert all(each.is_meta for each in tensors), kernel.fn.__name__
        assert min(grid) > 0 and max(grid[1:], default=0) < 2**16, "CUDA refuses such a grid"
        self.launches.append((kernel.fn.__name__, grid))

    def download(self, values):
        assert values.is_meta
        self.downloads += 1
        return np.ones(values.shape, torch.empty(0, dtype=values.dtype).numpy().dtype)
