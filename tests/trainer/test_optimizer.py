"""`AdamW`, checked against the optimizer of torch."""

import torch
from torch import nn

from nearshot.trainer.engine.optimizer import AdamW


def test_updates_equal_those_of_torch():
    torch.manual_seed(0)
    parameters = [nn.Parameter(torch.randn(shape)) for shape in [(), (3, 4), (4,), (2, 2)]]
    expected = [nn.Parameter(parameter.detach().clone()) for parameter in parameters]
    optimizer = AdamW(parameters, weight_decay=0.1)
    groups = [{"params": expected[1::2]}, {"params": expected[::2], "weight_decay": 0}]
    reference = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1, fused=True)

    for step in range(6):
        for index, parameter in enumerate(parameters):
            if index != step:  # A parameter without a gradient is not updated.
                parameter.grad = torch.randn_like(parameter)
                expected[index].grad = parameter.grad.clone()
        optimizer.apply_gradients(0.01)
        reference.step()
        reference.zero_grad()

    torch.testing.assert_close(parameters, expected, rtol=0, atol=0)
    torch.testing.assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"])
    assert all(parameter.grad is None for parameter in parameters)
