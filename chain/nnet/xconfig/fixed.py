"""Layers without trained parameters."""

from pathlib import Path

import numpy as np

from chain.nnet.components.base import check
from chain.nnet.config_line import boolean, integer, positive, real
from chain.nnet.descriptor import Descriptor
from chain.nnet.xconfig.layer import Layer

MAX_FIXED_DIM = 4096


def fixed_affine_layer(layer: Layer) -> None:
    """The matrix in `affine-transform-file`. An lda.mat that does not exist may be estimated later."""
    file, dim = layer.line.require("affine-transform-file", str), layer.line.get("dim", positive, layer.dim)
    layer.line.given(delay=integer)
    is_lda = layer.line.get("write-init-config", boolean, True) and Path(file).name == "lda.mat"
    if is_lda and layer.defer_lda and not Path(file).exists():
        check(dim <= layer.dim <= MAX_FIXED_DIM, f"LDA needs dim <= the input's dimension <= {MAX_FIXED_DIM}")
        layer.add_named(layer.name, "FixedAffine", "matrix=lda", {"lda": np.zeros((dim, layer.dim + 1))})
    else:
        layer.add("", "FixedAffine", matrix=f'"{file}"', input_dim=layer.dim, output_dim=dim)


def idct_layer(layer: Layer) -> None:
    """Turns MFCCs back into log filterbank energies. The matrix is made in memory, and no file is written."""
    dim, lifter = layer.line.get("dim", positive, layer.dim), layer.line.get("cepstral-lifter", real, 22.0)
    layer.line.given(affine_transform_file=str, include_in_init=boolean)
    check(max(dim, layer.dim) <= MAX_FIXED_DIM, f"an idct layer takes at most {MAX_FIXED_DIM} dimensions")
    with_bias = np.pad(idct_matrix(dim, layer.dim, lifter), ((0, 0), (0, 1)))
    layer.add_named(layer.name, "FixedAffine", "matrix=idct", {"idct": with_bias})


def idct_matrix(num_bins: int, num_ceps: int, lifter: float) -> np.ndarray:
    """(num_bins, num_ceps): undoes the liftering, then the orthonormal DCT-II."""
    k = np.arange(num_ceps)
    basis = np.cos(np.pi / num_bins * np.outer(np.arange(num_bins) + 0.5, k))
    lifter_gain = 1 + 0.5 * lifter * np.sin(np.pi * k / lifter) if lifter else 1
    return basis * np.sqrt(np.where(k == 0, 1, 2) / num_bins) / lifter_gain


def spec_augment_layer(layer: Layer) -> None:
    line = layer.line
    line.given(include_in_init=boolean)
    bands, zeroed = line.get("freq-max-proportion", real, 0.5), line.get("time-zeroed-proportion", real, 0.2)
    run = line.get("time-mask-max-frames", positive, 20)
    layer.add(".freq-mask", "GeneralDropout", dim=layer.dim, specaugment_max_proportion=bands)
    layer.add(
        ".time-mask", "SpecAugmentTimeMask", dim=layer.dim, zeroed_proportion=zeroed, time_mask_max_frames=run
    )


def delta_layer(layer: Layer) -> None:
    """Batchnorm of x[t], x[t + 1] - x[t - 1] and x[t - 2] - 2 x[t] + x[t + 2].

    Kaldi cannot sum one node at two scales, so the negative terms read copies of it.
    """
    x, dim = _single_node(layer), layer.dim
    for copy in ("copy1", "copy2"):
        layer.builder.add(f"dim-range-node name={x}_{copy} input-node={x} dim={dim} dim-offset=0")
    first = f"Sum(Offset(Scale(-1, {x}_copy1), -1), Offset({x}, 1))"
    second = f"Sum(Offset({x}, -2), Offset({x}, 2), Scale(-2, {x}_copy2))"
    layer.output = Descriptor.parse(f"Append({x}, {first}, {second})")
    layer.add_named(f"{x}_2", "NoOp", f"dim={3 * dim}")
    layer.add("", "BatchNorm", dim=3 * dim)


def combine_feature_maps_layer(layer: Layer) -> None:
    """Interleaves appended (height, filters) images into one image with all their filters."""
    line = layer.line
    height = line.require("height", positive)
    filters = [line.require("num-filters1", positive), line.require("num-filters2", positive)]
    filters.append(line.get("num-filters3", integer, 0))
    fits = filters[2] >= 0 and sum(filters) * height == layer.dim
    check(fits, f"{sum(filters)} filters of height {height} do not make the input's dimension {layer.dim}")
    images = np.split(np.arange(layer.dim), height * np.cumsum(filters[:-1]))
    columns = np.hstack([image.reshape(height, n) for image, n in zip(images, filters, strict=True)])
    layer.add("", "Permute", column_map=",".join(map(str, columns.ravel())))


def batchnorm_component(layer: Layer) -> None:
    layer.line.given(include_in_init=boolean)
    layer.add("", "BatchNorm", "", dim=layer.dim, **layer.options("target_rms"))


def renorm_component(layer: Layer) -> None:
    layer.add("", "Normalize", "", dim=layer.dim, **layer.options("target_rms"))


def no_op_component(layer: Layer) -> None:
    layer.add("", "NoOp", dim=layer.dim)


def dim_range_component(layer: Layer) -> None:
    dim, offset = layer.line.require("dim", positive), layer.line.get("dim-offset", integer, 0)
    source = _single_node(layer)
    layer.builder.add(f"dim-range-node name={layer.name} input-node={source} dim={dim} dim-offset={offset}")
    layer.output = Descriptor.of(layer.name)


def _single_node(layer: Layer) -> str:
    name = str(layer.input)
    check(name in layer.builder.nnet.nodes, "the input must be one layer; put a no-op-component before this")
    return name
