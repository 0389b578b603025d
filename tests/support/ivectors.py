"""I-vector extractors for tests."""

import numpy as np

from chain.io.stream import write_object


def train_kaldi_extractor(kaldi, golden, folder, dim=10):
    """Real Kaldi trains one on the golden features, in the layout of its train_ivector_extractor.sh."""
    folder.mkdir(exist_ok=True)
    (folder / "splice_opts").write_text("--left-context=2 --right-context=1\n")
    (folder / "online_cmvn.conf").write_text("# the defaults\n")
    lda = np.random.default_rng(0).normal(0, 0.01, (20, 161))
    write_object(folder / "final.mat", lambda writer: writer.matrix(lda))
    feats = f"ark:{golden}/feats/feats.ark"
    project = "splice-feats $(cat splice_opts) ark:- ark:- | transform-feats final.mat ark:-"
    steps = [
        f"compute-cmvn-stats {feats} global_cmvn.stats",
        f"apply-cmvn-online global_cmvn.stats {feats} ark:- | {project} ark:normalised.ark",
        f"copy-feats {feats} ark:- | {project} ark:raw.ark",
        "gmm-global-init-from-feats --num-gauss=16 --num-iters=5 ark:normalised.ark final.dubm",
        "gmm-global-to-fgmm final.dubm full.ubm",
        f"ivector-extractor-init --ivector-dim={dim} --use-weights=false full.ubm 0.ie",
        "gmm-global-get-post --n=5 final.dubm ark:normalised.ark ark:- | scale-post ark:- 0.1 ark:post.ark",
        "ivector-extractor-acc-stats 0.ie ark:raw.ark ark:post.ark stats",
        "ivector-extractor-est --gaussian-min-count=1 0.ie stats final.ie",
    ]
    kaldi(" && ".join(steps), cwd=folder)
    return folder


def write_random_extractor(folder, feature_dim, dim):
    """One Gaussian with unit variance, no splicing and a prior offset of 10. Returns its projection."""
    projection, ones = np.random.default_rng(0).normal(size=(feature_dim, dim)), np.ones((1, feature_dim))

    def write_ubm(writer):
        writer.token("<DiagGMM>", "<WEIGHTS>")
        writer.vector([1])
        for token, matrix in (("<MEANS_INVVARS>", 0 * ones), ("<INV_VARS>", ones)):
            writer.token(token)
            writer.matrix(matrix)
        writer.token("</DiagGMM>")

    def write_model(writer):
        writer.token("<IvectorExtractor>", "<w>")
        writer.matrix(np.zeros((0, 0)), np.float64)
        writer.token("<w_vec>")
        writer.vector([1], np.float64)
        writer.token("<M>")
        writer.int32(1)
        writer.matrix(projection, np.float64)
        writer.token("<SigmaInv>", "DP")
        writer.int32(feature_dim)
        writer.raw(np.eye(feature_dim)[np.tril_indices(feature_dim)].tobytes())
        writer.token("<IvectorOffset>")
        writer.float64(10)
        writer.token("</IvectorExtractor>")

    folder.mkdir(exist_ok=True)
    write_object(folder / "final.dubm", write_ubm)
    write_object(folder / "final.ie", write_model)
    write_object(folder / "final.mat", lambda writer: writer.matrix(np.eye(feature_dim)))
    write_object(
        folder / "global_cmvn.stats", lambda writer: writer.matrix(np.ones((2, feature_dim + 1)), np.float64)
    )
    (folder / "splice.conf").write_text("--left-context=0\n--right-context=0\n")
    (folder / "online_cmvn.conf").touch()
    return projection
