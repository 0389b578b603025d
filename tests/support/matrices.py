"""Views with awkward strides and offsets, for testing kernels."""

import numpy as np


class Embedded:
    """`host` placed on a device, `before` columns into a wider array whose margins must stay as they are."""

    def __init__(self, device, host, before=0, after=0):
        self.device, self.columns = device, slice(before, before + host.shape[-1])
        whole = np.full((*host.shape[:-1], self.columns.stop + after), 77, host.dtype)
        whole[..., self.columns] = host
        self.whole = device.array(whole)
        self.view = self.whole[..., self.columns]

    def result(self):
        whole = self.device.to_host(self.whole)
        assert np.all(np.delete(whole, self.columns, -1) == 77), "a write landed outside the view"
        return whole[..., self.columns]


def normal(seed, shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)
