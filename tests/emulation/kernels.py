"""The kernels that only CUDA has, written from their definitions: synchronised batch norm, and the cells of RNNs."""

import torch

_kernels = torch.library.Library("aten", "IMPL")


def install():
    for kernel in (
        *(batch_norm_elemt, batch_norm_backward_reduce, batch_norm_backward_elemt),
        *(_thnn_fused_lstm_cell, _thnn_fused_lstm_cell_backward_impl),
        *(_thnn_fused_gru_cell, _thnn_fused_gru_cell_backward),
    ):
        _kernels.impl(kernel.__name__, kernel, "CUDA")


def _by_channel(x, *vectors):
    return [vector.view(-1, *[1] * (x.dim() - 2)) if torch.is_tensor(vector) else vector for vector in vectors]


def _or(tensor, default):
    return default if tensor is None else tensor


def batch_norm_elemt(x, weight, bias, mean, inverse, eps):
    weight, bias, mean, inverse = _by_channel(x, _or(weight, 1), _or(bias, 0), mean, inverse)
    return ((x - mean) * inverse * weight + bias).to(x.dtype)


def batch_norm_backward_reduce(gradient, x, mean, inverse, weight, *wanted):
    others = [0, *range(2, x.dim())]
    total, product = gradient.to(mean.dtype).sum(others), (gradient * (x - _by_channel(x, mean)[0])).sum(others)
    return total, product, product * inverse, total.clone()


def batch_norm_backward_elemt(gradient, x, mean, inverse, weight, total, product, counts):
    mean, inverse, weight, total, product = _by_channel(x, mean, inverse, _or(weight, 1), total, product)
    correction = (total + (x - mean) * inverse.square() * product) / counts.sum()
    return ((gradient - correction) * inverse * weight).to(x.dtype)


def _thnn_fused_lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    enter, forget, new, leave = (from_input + from_hidden + _or(input_bias, 0) + _or(hidden_bias, 0)).chunk(4, 1)
    enter, forget, new, leave = enter.sigmoid(), forget.sigmoid(), new.tanh(), leave.sigmoid()
    cell = forget * cell + enter * new
    return leave * cell.tanh(), cell, torch.cat([enter, forget, new, leave], 1)


def _thnn_fused_lstm_cell_backward_impl(of_hidden, of_cell, cell_before, cell, gates, has_bias):
    (enter, forget, new, leave), squashed = gates.chunk(4, 1), cell.tanh()
    of_hidden = _or(of_hidden, 0)
    of_cell = _or(of_cell, 0) + of_hidden * leave * (1 - squashed.square())
    slopes = enter * (1 - enter), forget * (1 - forget), 1 - new.square(), leave * (1 - leave)
    of_gates = torch.cat([of_cell * new, of_cell * cell_before, of_cell * enter, of_hidden * squashed], 1)
    of_gates = of_gates * torch.cat(slopes, 1)
    return of_gates, of_cell * forget, of_gates.sum(0)


def _thnn_fused_gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    inputs, hiddens = (from_input + _or(input_bias, 0)).chunk(3, 1), (from_hidden + _or(hidden_bias, 0)).chunk(3, 1)
    reset, keep = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    new = (inputs[2] + reset * hiddens[2]).tanh()
    return new + keep * (hidden - new), torch.cat([reset, keep, new, hidden, hiddens[2]], 1)


def _thnn_fused_gru_cell_backward(gradient, saved, has_bias):
    reset, keep, new, hidden, recurrent = saved.chunk(5, 1)
    of_new = gradient * (1 - keep) * (1 - new.square())
    of_gates = [of_new * recurrent * reset * (1 - reset), gradient * (hidden - new) * keep * (1 - keep)]
    of_input, of_hidden = torch.cat([*of_gates, of_new], 1), torch.cat([*of_gates, of_new * reset], 1)
    return of_input, of_hidden, gradient * keep, of_input.sum(0), of_hidden.sum(0)
