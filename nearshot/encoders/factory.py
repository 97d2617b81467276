"""Selects the device, and creates the encoder for it: torch on CUDA, OpenVINO on the CPU."""

import ctypes
import sys
from functools import cache

from nearshot.encoders.base import Encoder
from nearshot.encoders.checkpoints import Checkpoint
from nearshot.errors import UsageError
from nearshot.progress import logger


def create_encoder(checkpoint: Checkpoint, device: str = "auto") -> Encoder:
    """Return an encoder that loads `checkpoint` on first use. Only its own backend is imported."""
    selected_device, _ = select_device(device)
    if selected_device == "cuda":
        from nearshot.encoders.torch_backend.encoder import TorchEncoder

        return TorchEncoder(checkpoint, "cuda")

    from nearshot.encoders.openvino_backend.encoder import OpenVinoEncoder

    return OpenVinoEncoder(checkpoint)


def select_device(device: str = "auto") -> tuple[str, str]:
    """Resolve `device` to "cpu" or "cuda", and return that with the reason for the choice.

    Raises:
        UsageError: `device` is not "auto", "cpu" or "cuda", or is "cuda" and CUDA is unusable.
    """
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError(f"device must be auto, cpu or cuda, got {device!r}.")
    if device == "cpu":
        return "cpu", "it was requested"
    cuda_error = _probe_cuda()
    if cuda_error is None:
        return "cuda", "a probe kernel ran on the GPU"
    if device == "cuda":
        raise UsageError(f"CUDA cannot be used: {cuda_error}. Pass --device cpu, or omit --device.")
    return "cpu", cuda_error


@cache
def _probe_cuda() -> str | None:
    """Return the reason that CUDA cannot be used, or None if a probe kernel runs."""
    try:  # Looking for the driver first spares machines without one the import of torch.
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "there is no NVIDIA driver"
    import torch

    if not torch.backends.cuda.is_built():
        return "this build of torch has no CUDA"
    try:
        _run_probe_kernel()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        if torch.cuda.device_count():
            logger.warning(
                f"torch {torch.__version__} cannot run on this GPU: {cause}. Update the NVIDIA "
                "driver, or install a torch build that supports the GPU."
            )
        return f"a probe kernel failed ({cause})"
    return None


def _run_probe_kernel() -> None:
    """Run one torch kernel and one cuBLAS kernel.

    `torch.cuda.is_available()` is also true for a GPU that the torch build has no kernels for.
    """
    import torch

    matrix = torch.ones((8, 8), dtype=torch.float16, device="cuda")
    (matrix @ matrix).sum().item()
