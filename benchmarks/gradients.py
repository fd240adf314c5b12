"""One private step's clipped gradient sum, beside Opacus: python benchmarks/gradients.py"""

import multiprocessing
import resource
import time
import warnings
from collections.abc import Callable

import torch
from opacus import GradSampleModule
from opacus.layers import DPGRU, DPLSTM
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn

from securefed.dp.gradients import ClippedGradients
from securefed.dp.sampling import asset_ids

STEPS, FEATURES, CLIP, REPEATS = 220, 24, 0.1, 15
LAYERS = {"LSTM": (nn.LSTM, DPLSTM, 128), "GRU": (nn.GRU, DPGRU, 32)}


class Net(nn.Module):
    def __init__(self, recurrent: type[nn.Module], size: int) -> None:
        super().__init__()
        self.encoder = nn.Linear(FEATURES, size // 2)
        self.memory = recurrent(size // 2, size, batch_first=True)
        self.head = nn.Linear(size, 1)

    def forward(self, rows: Tensor) -> Tensor:
        return self.head(self.memory(self.encoder(rows).tanh())[0]).squeeze(-1)


def losses(outputs: Tensor, targets: Tensor) -> Tensor:
    return (outputs - targets).square().mean(1)


def step_of(method: str, layer: str, batch: int, steps: int = STEPS) -> Callable[[], dict[str, Tensor]]:
    torch.manual_seed(0)
    ordinary, opacus_layer, size = LAYERS[layer]
    net = Net(ordinary, size)
    names, weights = zip(*net.named_parameters(), strict=True)
    inputs, targets = torch.randn(batch, steps, FEATURES), torch.rand(batch, steps)

    if method == "not private":
        return lambda: dict(
            zip(names, torch.autograd.grad(losses(net(inputs), targets).sum(), weights), strict=True)
        )
    if method == "securefed":
        # The slower setting, which is the one for a user's own module.
        clipped = ClippedGradients(net, losses, separable=False)
        clipped.check(inputs[:1], targets[:1])
        ids = asset_ids([f"engine {number}" for number in range(batch)])
        sizes = [weight.numel() for weight in weights]
        return lambda: dict(
            zip(names, clipped.sum(inputs, targets, CLIP, ids=ids)[0].split(sizes), strict=True)
        )

    twin = Net(opacus_layer, size)
    twin.load_state_dict(net.state_dict(), strict=False)  # Opacus has a second name for each weight
    wrapped = GradSampleModule(twin, loss_reduction="sum")
    optimiser = DPOptimizer(
        torch.optim.SGD(wrapped.parameters()), noise_multiplier=0, max_grad_norm=CLIP, expected_batch_size=1
    )

    def opacus_step() -> dict[str, Tensor]:
        optimiser.zero_grad(set_to_none=True)
        losses(wrapped(inputs), targets).sum().backward()
        optimiser.clip_and_accumulate()
        return {name: weight.summed_grad for name, weight in twin.named_parameters()}

    return opacus_step


def peak_megabytes(method: str, layer: str, batch: int) -> float:
    """How far one step raises the peak resident memory of a new process (Linux counts it in KiB)."""
    step_of(method, layer, 2, steps=2)()
    step = step_of(method, layer, batch)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    step()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def milliseconds(step: Callable[[], object]) -> float:
    start = time.process_time()
    step()
    return 1000 * (time.process_time() - start)


def main() -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Full backward hook")
    cases = [(layer, batch) for layer in LAYERS for batch in (14, 64)]
    # Memory comes first, while this process has no freed memory for its children to reuse.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        memory = {
            case: [pool.apply(peak_megabytes, (method, *case)) for method in ("Opacus", "securefed")]
            for case in cases
        }

    print(f"{STEPS} time steps, one thread, the least CPU time of {REPEATS} interleaved repeats\n")
    print("| layer | batch | no DP, ms | Opacus, ms | ours, ms | faster by | Opacus, MB | ours, MB |")
    print("|---" * 8 + "|")
    for layer, batch in cases:
        steps = [step_of(method, layer, batch) for method in ("not private", "Opacus", "securefed")]
        _, theirs, ours = (step() for step in steps)
        for name, total in ours.items():
            torch.testing.assert_close(total.float(), theirs[name].flatten(), rtol=1e-3, atol=1e-5)
        repeats = [[milliseconds(step) for step in steps] for _ in range(REPEATS)]
        plain, opacus, own = map(min, zip(*repeats, strict=True))
        print(
            f"| {layer} {LAYERS[layer][2]} | {batch} | {plain:.0f} | {opacus:.0f} | {own:.0f} "
            f"| {opacus / own:.1f}x | {memory[layer, batch][0]:.0f} | {memory[layer, batch][1]:.0f} |"
        )


if __name__ == "__main__":
    main()
