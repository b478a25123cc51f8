"""The simulated device computes what the CPU does, refuses what CUDA refuses, and notes where a host would wait."""

import copy
import io

import pytest
import torch
from torch import nn

from simdevice import waits


def test_values_and_gradients_are_the_cpus(sim):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.GELU(), nn.LSTM(6, 3))
    moved, x = copy.deepcopy(model).to(sim), torch.randn(5, 2, 8)
    for each, given in ((model, x), (moved, x.to(sim))):
        each(given)[0][:, 1:].square().sum().backward()
    for first, second in zip(model.parameters(), moved.parameters(), strict=True):
        assert second.grad.device == sim
        torch.testing.assert_close(second.grad.cpu(), first.grad)


def test_views_share_memory_and_copies_do_not(sim):
    host = torch.zeros(2, 3)
    x = host.to(sim)
    torch.save(x, file := io.BytesIO())
    copied, loaded = copy.deepcopy(x), torch.load(io.BytesIO(file.getvalue()))
    x.T[1].add_(1)
    assert x.tolist() == [[0, 1, 0]] * 2 and copied.device == loaded.device == sim
    assert not (host.any() or copied.any() or loaded.any())


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x, torch.ones(3)]),
        lambda x: x.gather(0, torch.tensor([0])),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: x.normal_(generator=torch.Generator()),
        lambda x: nn.LSTM(3, 2)(x[None]),
        lambda x: x.numpy(),
    ],
)
def test_two_devices_are_refused(sim, mix):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        mix(torch.ones(3, device=sim))


@pytest.mark.parametrize(
    ("work", "n_waits"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x[torch.tensor([0, 1])], 1),
        (lambda x: x.new_tensor([1, 2]), 1),
        (lambda x: x.repeat_interleave(x.long()), 1),
        (lambda x: x.repeat_interleave(x.long(), output_size=3), 0),
        (lambda x: torch.ones(3).to(x.device, non_blocking=True), 0),
        (lambda x: torch.where(x > 0, x * torch.tensor(2.0), x % 2), 0),
        (lambda x: x.__setitem__(x > 0, 2), 0),
    ],
)
def test_waits_are_noted_with_their_place(sim, work, n_waits):
    x = torch.ones(3, device=sim)
    with waits() as found:
        work(x)
    assert len(found) == n_waits and all("test_simdevice.py" in line for line in found)
