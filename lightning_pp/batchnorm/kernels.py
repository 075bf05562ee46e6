"""This is batch norm's arithmetic, taken apart where the ranks must talk. It has no communication or autograd.

torch's kernels for this purpose exist only on CUDA. On other devices its whole-layer kernels do the same jobs: in eval
mode the forward is any per-channel affine map, and the backward without an input gradient is the two sums.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Beyond this ratio of mean² to variance, single-precision kernels lose digits unless the mean is subtracted first.
_OFF_CENTRE = 1e4


class Statistics(NamedTuple):
    """They cover all ranks' samples, in double precision."""

    samples: int  # values in each channel
    mean: Tensor
    variance: Tensor  # biased
    eps: float

    @property
    def inverse_deviation(self) -> Tensor:
        return (self.variance + self.eps).rsqrt()


def moments(x: Tensor, eps: float) -> Tensor:
    """Return this rank's mean and biased variance, as two rows."""
    if not x.numel():
        return x.new_zeros((2, x.shape[1]), dtype=torch.float64)
    mean, variance = _moments(_dense(x))
    if not x.is_cuda and _is_off_centre(mean, variance + eps):
        rest, variance = _moments(x - _per_channel(mean, x))
        return torch.stack([mean.double() + rest, variance.double()])
    return torch.stack([mean, variance]).double()


def combine(counts: list[int], rows: Tensor, eps: float) -> Statistics:
    """Combine the ranks' `moments`. Only differences of means are squared, so a large mean costs no precision."""
    total = sum(counts)
    shares = rows.new_tensor(counts)[:, None] / max(total, 1)
    means, variances = rows.unbind(1)
    mean = (shares * means).sum(0)
    return Statistics(total, mean, (shares * (variances + (means - mean).square())).sum(0), eps)


def normalise(x: Tensor, weight: Tensor | None, bias: Tensor | None, statistics: Statistics) -> Tensor:
    if not x.numel():
        return torch.empty_like(x)
    dtype = _working_type(x)
    weight, bias = _cast(weight, dtype), _cast(bias, dtype)
    if x.is_cuda:
        mean, inverse = statistics.mean.to(dtype), statistics.inverse_deviation.to(dtype)
        return torch.batch_norm_elemt(_dense(x), weight, bias, mean, inverse, statistics.eps)
    centred, mean = _centred(x, statistics)
    variance = statistics.variance.to(dtype)
    return torch.native_batch_norm(centred, weight, bias, mean, variance, False, 0.0, statistics.eps)[0].to(x.dtype)


def gradient_sums(gradient: Tensor, x: Tensor, statistics: Statistics) -> Tensor:
    """Return this rank's gradients of the weight and the bias, as two rows."""
    dtype = _working_type(x)
    if not x.numel():
        return x.new_zeros((2, x.shape[1]), dtype=dtype)
    inverse = statistics.inverse_deviation.to(dtype)
    ones = torch.ones_like(inverse)  # the kernels take the type of their results from the weight
    if x.is_cuda:
        mean = statistics.mean.to(dtype)
        sums = torch.batch_norm_backward_reduce(_dense(gradient), _dense(x), mean, inverse, ones, False, True, True)
        return torch.stack(sums[2:])
    x, mean = _centred(x, statistics)
    sums = torch.ops.aten.native_batch_norm_backward(
        gradient.to(x.dtype), x, ones, None, None, mean, inverse, True, statistics.eps, [False, True, True]
    )
    return torch.stack(sums[1:])


def input_gradient(
    gradient: Tensor | None, x: Tensor, weight: Tensor | None, statistics: Statistics, totals: Tensor
) -> Tensor:
    """`totals` is all ranks' `gradient_sums`. They give the input a gradient even if the output has none."""
    if not x.numel():
        return torch.zeros_like(x)
    dtype, inverse = _working_type(x), statistics.inverse_deviation
    slope, offset = totals / statistics.samples
    if x.is_cuda:
        gradient = torch.zeros_like(x) if gradient is None else gradient
        mean, inverse, offset, slope = (t.to(dtype) for t in (statistics.mean, inverse, offset, slope / inverse))
        one = x.new_ones(1, dtype=torch.int32)  # the sums are divided already, and the true count may not fit
        return torch.batch_norm_backward_elemt(
            _dense(gradient), _dense(x), mean, inverse, _cast(weight, dtype), offset, slope, one
        )
    scale = inverse if weight is None else inverse * weight
    result = normalise(x, -scale * slope, -scale * offset, statistics)
    return result if gradient is None else result.addcmul_(gradient, _per_channel(scale.to(dtype), x))


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    # Given running statistics, the kernel answers in their type and not in the input's.
    unused = x.new_zeros((2, x.shape[1]), dtype=_working_type(x))
    return torch.batch_norm_update_stats(x, unused[0], unused[1], 0.0)


def _centred(x: Tensor, statistics: Statistics) -> tuple[Tensor, Tensor]:
    """Return the input, shifted if it lies far from zero, and the mean that is left in it."""
    mean = statistics.mean.to(_working_type(x))
    if not _is_off_centre(statistics.mean, statistics.variance + statistics.eps):
        return x, mean
    return x - _per_channel(mean, x), (statistics.mean - mean).to(mean.dtype)


def _is_off_centre(mean: Tensor, variance: Tensor) -> bool:
    return bool((mean.square() > _OFF_CENTRE * variance).any())


def _dense(x: Tensor) -> Tensor:
    channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim(), torch.contiguous_format)
    return x if x.is_contiguous(memory_format=channels_last) else x.contiguous()


def _working_type(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _cast(values: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if values is None else values.to(dtype).contiguous()


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.dim() - 2))
