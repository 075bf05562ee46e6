"""Time OrderedSyncBatchNorm's forward and backward beside nn.BatchNorm2d's, and count what each saves for the backward.

Two replicas talk over gloo on loopback, with one thread each. Each has an input of 32×64×56×56. The layers take turns,
and a round lasts until the slower replica ends it. The run fails if the result differs from one process's.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

from harness import on_ranks
from lightning_pp import OrderedSyncBatchNorm

REPLICAS = 2
SHAPE, QUICK_SHAPE = (32, 64, 56, 56), (4, 8, 6, 6)
WARM_UP_ROUNDS = 2
FORMATS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}


def step(layer, x, gradient):
    output = layer(x)
    return output, torch.autograd.grad(output, [x, *layer.parameters()], gradient)[0]


def seconds(layer, x, gradient):
    """Elapsed and CPU time, each of the slower replica."""
    dist.barrier()
    wall, cpu = time.perf_counter(), time.process_time()
    step(layer, x, gradient)
    spent = torch.tensor([time.perf_counter() - wall, time.process_time() - cpu])
    dist.all_reduce(spent, dist.ReduceOp.MAX)
    return spent.tolist()


def saved_bytes(layer, x):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes), lambda _: None):
        layer(x)
    return sum(sizes)


def measure(name, shape, rounds):
    rank = dist.get_rank()
    torch.manual_seed(0)
    whole = [torch.randn(REPLICAS * shape[0], *shape[1:]) for _ in range(2)]
    x, gradient = (tensor.chunk(REPLICAS)[rank].clone(memory_format=FORMATS[name]) for tensor in whole)
    x.requires_grad_()
    layers = [nn.BatchNorm2d(shape[1]), OrderedSyncBatchNorm.convert(nn.BatchNorm2d(shape[1]))]
    expected = step(nn.BatchNorm2d(shape[1]), whole[0].requires_grad_(), whole[1])
    for found, wanted in zip(step(layers[1], x, gradient), expected, strict=True):
        # torch's channels-last kernel adds up 100,000 values in single precision.
        torch.testing.assert_close(found, wanted.chunk(REPLICAS)[rank], rtol=1e-4, atol=1e-4)
    del whole, expected

    times = [[seconds(layer, x, gradient) for layer in layers] for _ in range(WARM_UP_ROUNDS + rounds)]
    times = times[WARM_UP_ROUNDS:]
    sizes = [saved_bytes(layer, x) for layer in layers]
    if rank == 0:
        print(f"\nbatch norm, {'×'.join(map(str, shape))}, {name}: medians of {rounds} rounds")
        print(f"  {'':24}{'elapsed, ms':>14}{'CPU, ms':>14}{'saved, bytes':>16}")
        for place, layer in enumerate(layers):
            wall, cpu = (1000 * statistics.median(both[place][clock] for both in times) for clock in range(2))
            print(f"  {type(layer).__name__:24}{wall:14.1f}{cpu:14.1f}{sizes[place]:16,}")
        wall, cpu = (statistics.median(ours[clock] / plain[clock] for plain, ours in times) for clock in range(2))
        print(f"  {'ours ÷ BatchNorm2d':24}{wall:14.2f}{cpu:14.2f}{sizes[1] / sizes[0]:16.2f}", flush=True)


def run_rank(arguments):
    for name in FORMATS:
        measure(name, QUICK_SHAPE if arguments.quick else SHAPE, 3 if arguments.quick else arguments.rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--quick", action="store_true", help="a tiny input, to check that the benchmark runs")
    on_ranks(REPLICAS, run_rank, parser.parse_args())


if __name__ == "__main__":
    main()
