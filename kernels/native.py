"""Building and calling the kernels that are written in C, for CPUs with AVX2."""

import ctypes
import subprocess
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor


class NativeLibrary:
    """A C file that gcc builds when it is first needed. Its functions take pointers, and then sizes."""

    def __init__(self, source: Path, *flags: str) -> None:
        self._source, self._flags = source, flags

    @cached_property
    def obstacle(self) -> str | None:
        """Why the library cannot run on this machine, or None if it can."""
        if not torch.cpu.get_capabilities().get("avx2"):
            return "this CPU has no AVX2"
        try:
            _ = self._library
        except (OSError, subprocess.CalledProcessError) as error:
            return f"it needs gcc with OpenMP to build its kernel ({error})"
        return None

    @cached_property
    def _library(self) -> ctypes.CDLL:
        with TemporaryDirectory() as folder:
            flags, path = ["-O2", "-mavx2", "-fopenmp", "-shared", "-fPIC"], Path(folder) / "op.so"
            subprocess.run(["gcc", *flags, *self._flags, self._source, "-o", path, "-lm"], check=True)
            return ctypes.CDLL(str(path))

    def call(self, function: str, tensors: Sequence[Tensor], sizes: Sequence[int]) -> None:
        pointers = (ctypes.c_void_p(each.data_ptr()) for each in tensors)
        getattr(self._library, function)(*pointers, *map(ctypes.c_int64, sizes))
