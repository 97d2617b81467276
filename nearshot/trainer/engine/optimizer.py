"""AdamW on torch's fused kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

BETAS = (0.9, 0.999)
EPSILON = 1e-8


class AdamW:
    """Makes the same updates as `torch.optim.AdamW(fused=True)`.

    That class imports `torch._dynamo`, which takes longer than training a head.

    Args:
        parameters: The tensors to update in place.
        weight_decay: Applies to matrices only, and not to gains, biases or temperatures.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], weight_decay: float) -> None:
        self._parameters = sorted(parameters, key=lambda parameter: parameter.ndim <= 1)
        matrix_count = sum(parameter.ndim > 1 for parameter in parameters)
        self._groups = [
            (range(matrix_count), weight_decay),
            (range(matrix_count, len(parameters)), 0.0),
        ]
        self._states: dict[int, dict[str, Tensor]] = {}  # By index, from the first gradient on.

    @torch.no_grad()
    def apply_gradients(self, learning_rate: float) -> None:
        """Update each parameter that has a gradient, and clear that gradient."""
        for indices, weight_decay in self._groups:
            parameters: list[Tensor] = []
            gradients, states = [], []
            for index in indices:
                parameter = self._parameters[index]
                if parameter.grad is None:
                    continue
                if index not in self._states:
                    self._states[index] = _create_state(parameter)
                parameters.append(parameter)
                gradients.append(parameter.grad)
                states.append(self._states[index])
                parameter.grad = None
            adamw(
                parameters,
                gradients,
                exp_avgs=[state["exp_avg"] for state in states],
                exp_avg_sqs=[state["exp_avg_sq"] for state in states],
                max_exp_avg_sqs=[],
                state_steps=[state["step"] for state in states],
                fused=True,
                amsgrad=False,
                beta1=BETAS[0],
                beta2=BETAS[1],
                lr=learning_rate,
                weight_decay=weight_decay,
                eps=EPSILON,
                maximize=False,
            )

    def state_dict(self) -> dict[str, Any]:
        """Return the step count and the moments of each parameter, in the format of torch."""
        return {"state": self._states}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore the result of `state_dict`, on the devices of the parameters."""
        for index, state in state_dict["state"].items():
            device = self._parameters[index].device
            self._states[index] = {name: tensor.to(device) for name, tensor in state.items()}


def _create_state(parameter: Tensor) -> dict[str, Tensor]:
    return {
        "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
        "exp_avg": torch.zeros_like(parameter),
        "exp_avg_sq": torch.zeros_like(parameter),
    }
