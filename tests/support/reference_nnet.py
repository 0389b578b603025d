"""A float64 forward pass, one frame at a time, written from the components' definitions."""

import numpy as np

from chain.nnet.components import convolution, dropout, linear, nonlinear, simple
from chain.nnet.nodes import DimRangeNode, InputNode, OutputNode


def reference_forward(nnet, inputs, output_times, *, batch_statistics, masks=None):
    """{node: float64 (times, sequences, dim)} for the nodes of `output_times`.

    inputs: {name: NnetInput}. masks: {component: {time: (sequences, block_dim)}}. A ReLU's says which
    units are active.
    """
    values = {}
    for name, times in nnet.required_times(output_times).items():
        node = nnet.nodes[name]

        def read(t, node=node):
            parts = [
                sum(
                    (term.scale * values[term.node][int(term.times(np.array(t)))] for term in part.terms),
                    part.constant,
                )
                for part in node.input.parts()
            ]
            return np.concatenate(parts, axis=1)

        if isinstance(node, InputNode):
            frames = inputs[name].values[np.searchsorted(inputs[name].times, times)].astype(float)
        elif isinstance(node, DimRangeNode):
            frames = [values[node.input_node][t][:, node.dim_offset :][:, : node.dim] for t in times]
        elif isinstance(node, OutputNode):
            frames = [read(t) for t in times]
        else:
            component = nnet.components[node.component]
            x = np.array([[read(t + offset) for t in times] for offset in component.input_offsets])
            mask = (masks or {}).get(node.component)
            frames = apply(component, x, batch_statistics, mask and np.array([mask[t] for t in times]))
        values[name] = dict(zip(times.tolist(), frames, strict=True))
    return {name: np.array([values[name][t] for t in times]) for name, times in output_times.items()}


def apply(c, at_offsets, batch_statistics, mask):
    x = at_offsets[0]
    blocks = x.reshape(*x.shape[:2], -1, getattr(c, "block_dim", x.shape[2]))
    match c:
        case convolution.TimeHeightConvolutionComponent():
            return convolve(c, at_offsets.reshape(*at_offsets.shape[:3], c.height_in, -1))
        case linear.LinearMap():
            bias = 0 if c.bias_params is None else c.bias_params
            return np.concatenate(at_offsets, axis=2) @ c.linear_params.T + bias
        case nonlinear.RectifiedLinearComponent():
            return np.maximum(x, 0) if mask is None else x * mask
        case nonlinear.BatchNormComponent():
            fresh = batch_statistics and not c.test_mode
            mean, var = (
                (blocks.mean((0, 1, 2)), blocks.var((0, 1, 2))) if fresh else (c.stats_mean, c.stats_var)
            )
            return ((blocks - mean) * c.target_rms / np.sqrt(var + c.epsilon)).reshape(x.shape)
        case nonlinear.NormalizeComponent():
            return (blocks * c.target_rms / np.sqrt((blocks**2).mean(3, keepdims=True))).reshape(x.shape)
        case nonlinear.LogSoftmaxComponent():
            return x - np.logaddexp.reduce(x, axis=2, keepdims=True)
        case convolution.MaxpoolingComponent():
            images = x.reshape(*x.shape[:2], *c.input_shape)
            windows = np.lib.stride_tricks.sliding_window_view(images, c.pool_size[:2], axis=(2, 3))
            return windows[:, :, :: c.pool_x_step, :: c.pool_y_step].max((5, 6)).reshape(*x.shape[:2], -1)
        case simple.PermuteComponent():
            return x[:, :, c.column_map]
        case simple.FixedScaleComponent():
            return x * c.scales
        case simple.FixedBiasComponent():
            return x + c.bias
    if mask is not None:
        return (blocks * mask[:, :, None]).reshape(x.shape)
    return x * (1 - c.dropout_proportion) if isinstance(c, dropout.DropoutComponent) else x


def convolve(c, images):
    weights = np.split(c.linear_params, len(c.offsets), axis=1)
    result = np.zeros((*images.shape[1:3], c.height_out, c.num_filters_out)) + c.bias_params
    for height in range(c.height_out):
        for (dt, dh), matrix in zip(c.offsets, weights, strict=True):
            if 0 <= (source := height * c.height_subsample_out + dh) < c.height_in:
                result[:, :, height] += images[c.time_offsets.index(dt), :, :, source] @ matrix.T
    return result.reshape(*images.shape[1:3], -1)
