"""Calls a kernel on a device with NumPy arrays. Views of one array stay views of one allocation there."""

import numpy as np

from tilebridge.core.ir.dtypes import DTYPES


def _root(array):
    return _root(array.base) if isinstance(array.base, np.ndarray) else array


def run_mirrored(upload, view, download, kernel, /, *args, **kwargs):
    """Updates the arrays that the kernel writes, and returns its outputs as NumPy arrays.

    `upload(bytes)` gives a device array, `view(that, byte offset, like)` a view of it, and `download` a NumPy copy.
    """
    mirrors = {}

    def argument(value):
        if not isinstance(value, np.ndarray):
            return value
        root = _root(value)
        if id(root) not in mirrors:
            raw = root.ravel(order="K").view(np.uint8)
            # Small atomics work on the enclosing word, which an allocation always holds.
            mirrors[id(root)] = raw, upload(np.pad(raw, (0, -raw.size % 4)))
        return view(mirrors[id(root)][1], value.ctypes.data - root.ctypes.data, value)

    def output(value):
        if isinstance(value, list | tuple):
            return [output(each) for each in value]
        return None if value is None else download(value)

    result = output(kernel(*map(argument, args), **{name: argument(value) for name, value in kwargs.items()}))
    for raw, mirror in mirrors.values():
        contents = download(mirror)
        if raw.flags.writeable:
            raw[:] = contents[: raw.size]
    return result


def run_with_torch(kernel, /, *args, **kwargs):
    """On PyTorch's current GPU."""
    import torch

    def view(mirror, offset, like):
        dtype = getattr(torch, like.dtype.name)
        if not like.size:
            return torch.empty(like.shape, dtype=dtype, device=mirror.device)
        flat = mirror[offset:]
        flat = flat[: len(flat) - len(flat) % like.itemsize].view(dtype)
        return flat.as_strided(like.shape, [stride // like.itemsize for stride in like.strides])

    def download(tensor):
        dtype = DTYPES[str(tensor.dtype).removeprefix("torch.")].numpy
        if not tensor.numel():
            return np.empty(tensor.shape, dtype)
        return tensor.contiguous().reshape(-1).view(torch.uint8).cpu().numpy().view(dtype).reshape(tensor.shape)

    result = run_mirrored(lambda raw: torch.from_numpy(raw).cuda(), view, download, kernel, *args, **kwargs)
    torch.cuda.synchronize()
    return result
