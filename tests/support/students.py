"""A student for a tiny checkpoint, in place of the adapter that ships for the default model."""

from filelock import FileLock

from nearshot.encoders import checkpoints


def install_student(monkeypatch, checkpoint):
    """Make the local SigLIP `checkpoint` the default, and give it a student that `fast` names."""
    from tests.conftest import CACHE_DIRECTORY

    adapter_path = CACHE_DIRECTORY / f"{checkpoint.revision}-adapter.safetensors"
    with FileLock(f"{adapter_path}.lock"):  # It is cached, since building it imports torch.
        if not adapter_path.exists():
            write_adapter(checkpoints.fetch_checkpoint(checkpoint), adapter_path)
    monkeypatch.setattr(checkpoints, "DEFAULT_CHECKPOINT", checkpoint)
    monkeypatch.setattr(checkpoints, "STUDENT_ADAPTER_PATH", adapter_path)


def write_adapter(teacher_directory, adapter_path):
    """Write a calibrated adapter that halves the input size, and shifts one bias."""
    from dataclasses import replace

    import torch

    from nearshot.encoders.export.calibration import measure_activation_ranges
    from nearshot.encoders.synthetic_images import generate_images
    from nearshot.encoders.torch_backend.fused_siglip import FusedSiglipVision
    from nearshot.encoders.torch_backend.model import EncoderModel
    from nearshot.encoders.torch_backend.student import StudentAdapter, apply_adapter

    teacher = EncoderModel.load(teacher_directory)
    image_size = teacher.transform.height // 2
    bias_delta = torch.linspace(-0.1, 0.1, teacher.model.config.vision_config.hidden_size)
    adapter = StudentAdapter(image_size, {}, {}, {"post_layernorm.bias": bias_delta})
    tower = FusedSiglipVision(apply_adapter(teacher, adapter).model.vision_model)
    pixels = torch.from_numpy(generate_images(32, image_size, image_size, seed=1))
    ranges = measure_activation_ranges(tower, [pixels])
    replace(adapter, activation_ranges=ranges).save(adapter_path)
