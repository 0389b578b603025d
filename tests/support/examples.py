"""Small random chain examples."""

import numpy as np

from chain.egs.example import CHAIN_EXAMPLE, ChainExample, ExampleInput, ExampleOutput
from chain.io.compressed import CompressedMatrix
from chain.io.fst import Fst
from chain.io.table import TableWriter
from chain.supervision.supervision import Supervision

NUM_PDFS = 11


def random_example(seed, frames=4, dim=5, context=4, *, compress=True, ivector_dim=0, constrained=True):
    """One sequence of `frames` outputs, at a frame subsampling factor of 3."""
    rng = np.random.default_rng(seed)
    store = CompressedMatrix.compress if compress else np.float32
    inputs = [
        ExampleInput.from_features("input", -context, store(rng.normal(size=(3 * frames + 2 * context, dim))))
    ]
    if ivector_dim:
        inputs.append(ExampleInput.from_features("ivector", 0, store(rng.normal(size=(1, ivector_dim)))))
    source = np.repeat(np.arange(frames), rng.integers(1, 4, frames))
    labels = 1 + (np.arange(len(source)) + rng.integers(NUM_PDFS)) % NUM_PDFS
    fst = Fst.from_arcs(source, source + 1, labels, labels, rng.random(len(source)), [np.inf] * frames + [0])
    if constrained:
        supervision = Supervision.constrained(fst, frames, NUM_PDFS)
    else:
        supervision = Supervision.per_sequence([fst], [frames], NUM_PDFS)
        supervision.alignment_pdfs = rng.integers(NUM_PDFS, size=frames, dtype=np.int32)
    output = ExampleOutput.from_supervision(supervision, rng.random(frames, np.float32), 3)
    return ChainExample(tuple(inputs), (output,))


def write_examples(path, examples, options=""):
    """examples: key -> example. Returns the specifier that reads them."""
    with TableWriter(f"ark{options}:{path}", CHAIN_EXAMPLE) as writer:
        for key, example in examples.items():
            writer.write(key, example)
    return f"ark:{path}"
