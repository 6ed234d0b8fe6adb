"""Launches a kernel on NumPy arrays on any target, a real GPU included."""

import numpy as np

DEFAULT_TARGETS = ("interpreter", "cpu", "sim:sm_80", "sim:sm_90")
FENCE_BYTES, FENCE = 4096, 0xA5  # around each buffer on the card, to show a store that strays


def missing_for(target):
    if not target.startswith("cuda"):
        return None
    try:
        import torch
    except ImportError:
        return "PyTorch"
    return None if torch.cuda.is_available() else "a GPU"


def storage_of(array):
    """The bytes of the array that owns the memory of a view."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.ravel("K").view(np.uint8)


class Launcher:
    def __init__(self, target):
        self.target = target
        self.on_card = target.startswith("cuda")

    def __call__(self, kernel, grid, *args, **options):
        grid = (grid,) if isinstance(grid, int) else grid
        if not self.on_card:
            return kernel[grid](*args, **options, target=self.target)
        if ":" in self.target:
            options["target"] = self.target.partition(":")[2]
        mirror = _Mirror()
        result = kernel[grid](*map(mirror.upload, args), **{name: mirror.upload(x) for name, x in options.items()})
        mirror.download()
        return result


class _Mirror:
    """Copies whole storages to the card and back, so that views keep their offsets and still overlap."""

    def __init__(self):
        import torch

        self.torch, self.copies = torch, {}

    def upload(self, arg):
        if type(arg) is tuple:
            return tuple(map(self.upload, arg))
        if not isinstance(arg, np.ndarray):
            return arg
        torch, host = self.torch, storage_of(arg)
        if host.ctypes.data not in self.copies:
            fenced = np.pad(host, (FENCE_BYTES, FENCE_BYTES + -host.size % 8), constant_values=FENCE)
            self.copies[host.ctypes.data] = host, torch.from_numpy(fenced).cuda()
        typed = self.copies[host.ctypes.data][1].view(getattr(torch, arg.dtype.name))
        offset = (FENCE_BYTES + arg.ctypes.data - host.ctypes.data) // arg.itemsize
        return typed.as_strided(arg.shape, [stride // arg.itemsize for stride in arg.strides], offset)

    def download(self):
        for host, device in self.copies.values():
            before, inside, after = np.split(device.cpu().numpy(), [FENCE_BYTES, FENCE_BYTES + host.size])
            assert (before == FENCE).all() and (after == FENCE).all(), "the kernel wrote outside a buffer"
            if host.flags.writeable:
                host[:] = inside
