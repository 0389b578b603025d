"""The networks whose training step is timed, as xconfig with $num_targets."""

from typing import NamedTuple


class Network(NamedTuple):
    graph: str  # whose pdfs it predicts
    xconfig: str
    checked_as: str | None = None  # with random masks, Kaldi's own seeds differ too much to compare with


def _tdnnf(dim: int, bottleneck: int, strides: list[int], first: int, more: str) -> list[str]:
    return [
        f"tdnnf-layer name=tdnnf{number} dim={dim} bottleneck-dim={bottleneck} time-stride={stride} {more}"
        for number, stride in enumerate(strides, start=first)
    ]


def _xconfig(hidden: list[str], dim: int, small: int, l2: str, output_l2: float) -> str:
    lines = ["input dim=40 name=input", *hidden]
    lines.append(f"linear-component name=prefinal-l dim={small} orthonormal-constraint=-1.0 {l2}")
    for name, more in ("output", "include-log-softmax=false"), ("output-xent", "learning-rate-factor=5.0"):
        lines.append(
            f"prefinal-layer name=prefinal-{name} input=prefinal-l big-dim={dim} small-dim={small} {l2}"
        )
        lines.append(f"output-layer name={name} dim=$num_targets l2-regularize={output_l2} {more}")
    return "\n".join(lines)


def _plain(dim: int, bottleneck: int, layers: int, small: int) -> str:
    l2 = "l2-regularize=0.008"
    hidden = [f"relu-batchnorm-layer name=tdnn1 input=Append(-1,0,1) dim={dim} {l2}"]
    hidden += _tdnnf(dim, bottleneck, [1, 1, 1, 0] + [3] * (layers - 4), 2, f"bypass-scale=0.75 {l2}")
    return _xconfig(hidden, dim, small, l2, 0.002)


def _convolutional(*, masks: bool) -> str:
    l2, height = "l2-regularize=0.009", 40
    hidden = [
        "idct-layer name=idct dim=40 cepstral-lifter=22 affine-transform-file=idct.mat",
        "batchnorm-component name=batchnorm0",
    ]
    if masks:
        hidden.append(
            "spec-augment-layer name=masks freq-max-proportion=0.5 time-zeroed-proportion=0.2 "
            "time-mask-max-frames=20"
        )
    for number, (filters, stride) in enumerate(
        [(48, 1), (48, 1), (64, 2), (64, 1), (64, 2), (128, 2)], start=1
    ):
        hidden.append(
            f"conv-relu-batchnorm-layer name=cnn{number} time-offsets=-1,0,1 height-offsets=-1,0,1 {l2} "
            f"height-in={height} height-out={(height := height // stride)} height-subsample-out={stride} "
            f"num-filters-out={filters}" + " learning-rate-factor=0.333 max-change=0.25" * (number == 1)
        )
    hidden += _tdnnf(768, 192, [0], 7, f"bypass-scale=0.0 {l2}")
    hidden += _tdnnf(768, 96, [3] * 8, 8, f"bypass-scale=0.66 {l2}")
    return _xconfig(hidden, 768, 192, l2, 0.0045)


# In the shapes of Kaldi's LibriSpeech TDNN-F, and of its mini-LibriSpeech TDNN-F and CNN-TDNN-F.
NETWORKS = {
    "20M": Network("large", _plain(1536, 160, 16, 256)),
    "5M": Network("medium", _plain(768, 96, 12, 192)),
    "cnn": Network("medium", _convolutional(masks=True), checked_as="cnn-unmasked"),
    "cnn-unmasked": Network("medium", _convolutional(masks=False)),
}
