"""A SigLIP student: the teacher's weights on a smaller input, plus a distilled adapter.

An adapter is a safetensors file of float16 arrays, with the input size as its metadata
`image_size`. `NAME` is a parameter of the vision model, after `resize_input`.

    lora_a/NAME, lora_b/NAME   `(rank, fan_in)` and `(fan_out, rank)`: NAME += lora_b @ lora_a
    delta/NAME                 NAME += delta
    ranges/KEY                 activation ranges for static int8, as in `export.calibration`
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F

from nearshot.encoders.torch_backend.model import EncoderModel

ADAPTER_FILENAME = "student_adapter.safetensors"
"""The adapter's name in the directory of a checkpoint that `train --distill` has merged it into."""


@dataclass(frozen=True)
class StudentAdapter:
    """The content of an adapter file. The module docstring describes each group of arrays."""

    image_size: int
    lora_a: dict[str, Tensor]
    lora_b: dict[str, Tensor]
    deltas: dict[str, Tensor]
    activation_ranges: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read an adapter file."""
        groups: dict[str, dict[str, Tensor]] = {
            "lora_a": {},
            "lora_b": {},
            "delta": {},
            "ranges": {},
        }
        with safe_open(path, "pt") as file:
            image_size = int(file.metadata()["image_size"])
            for key in file.offset_keys():
                group, name = key.split("/")
                groups[group][name] = file.get_tensor(key)
        return cls(
            image_size, groups["lora_a"], groups["lora_b"], groups["delta"], groups["ranges"]
        )

    def save(self, path: Path) -> None:
        """Write an adapter file."""
        groups = {
            "lora_a": self.lora_a,
            "lora_b": self.lora_b,
            "delta": self.deltas,
            "ranges": self.activation_ranges,
        }
        tensors = {}
        for group, tensors_by_name in groups.items():
            for name, tensor in tensors_by_name.items():
                tensors[f"{group}/{name}"] = tensor.half().contiguous()
        save_file(tensors, path, metadata={"image_size": str(self.image_size)})


@torch.no_grad()
def apply_adapter(teacher: EncoderModel, adapter: StudentAdapter) -> EncoderModel:
    """Return the student that `adapter` describes. It reuses and modifies `teacher`'s weights."""
    student = resize_input(teacher, adapter.image_size)
    parameters = dict(student.model.vision_model.named_parameters())
    for name, lora_a in adapter.lora_a.items():
        update = adapter.lora_b[name].float() @ lora_a.float()
        parameters[name].add_(update.view_as(parameters[name]))
    for name, delta in adapter.deltas.items():
        parameters[name].add_(delta)
    return student


@torch.no_grad()
def resize_input(model: EncoderModel, image_size: int) -> EncoderModel:
    """Return a SigLIP `model` for `image_size` square pixels, with interpolated positions.

    The result reuses and modifies `model`'s network. `image_size` is a multiple of the patch size.
    """
    embeddings = model.model.vision_model.embeddings
    old_side = embeddings.image_size // embeddings.patch_size
    new_side = image_size // embeddings.patch_size
    position_grid = embeddings.position_embedding.weight.T.reshape(1, -1, old_side, old_side)
    resized_grid = F.interpolate(position_grid, size=new_side, mode="bilinear", antialias=True)
    positions = resized_grid[0].flatten(1).T.contiguous()  # (new_side², dimension)

    embeddings.position_embedding = nn.Embedding.from_pretrained(positions, freeze=False)
    embeddings.position_ids = torch.arange(len(positions))[None]
    embeddings.num_patches = embeddings.num_positions = len(positions)
    embeddings.image_size = model.model.config.vision_config.image_size = image_size

    preprocessor_config = model.preprocessor_config | {
        "size": {"height": image_size, "width": image_size},
        "resample": int(Image.Resampling.BICUBIC),  # It blurs a small input less than bilinear.
    }
    return EncoderModel(model.model, preprocessor_config, model.tokenizer_directory).eval()
