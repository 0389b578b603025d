"""Train the encoder with ChainLoss, alone or under torchrun, and write EXP_DIR/encoder.pt."""

import argparse
import os
import sys
import time
from pathlib import Path

import torch
from encoder import Encoder
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from chain import ChainError, ChainTrainingOptions
from chain.torch import ChainDataset, ChainLoss

FRAMES_PER_STEP = 4000  # over all ranks
UNMASKED = 0.25  # of the epochs: under SpecAugment, a flat start settles on wrong alignments
LEARNING_RATE, WEIGHT_DECAY = 0.003, 0.1
OBJECTIVE = ChainTrainingOptions(l2_regularize=5e-4, leaky_hmm_coefficient=0.1, xent_regularize=0.1)
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def choose_device(use_gpu):
    if use_gpu == "no" or (use_gpu == "optional" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        sys.exit(f"--use-gpu={use_gpu}, but PyTorch finds no GPU; install its CUDA build, or pass no")
    torch.cuda.set_device(index := int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return torch.device("cuda", index)


def load_batches(dataset, device):
    """AN4 is small, so its batches are made once and stay on the device. A large corpus would be streamed."""
    loader = DataLoader(dataset, batch_size=None, num_workers=min(torch.get_num_threads(), 8))
    return [
        (features.to(device, copy=True), lengths.to(device, copy=True), supervision)
        for _, features, lengths, supervision in loader
    ]


def train(model, criterion, batches, epochs, seed):
    sampler = DistributedSampler(batches, RANKS, RANK, seed=seed)
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, weight_decay=WEIGHT_DECAY, fused=True)
    steps, started = epochs * len(sampler), time.monotonic()
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, steps, pct_start=0.15)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        totals = 0
        for index in sampler:
            features, lengths, supervision = batches[index]
            output, xent_output = model(features, lengths, masked=epoch >= UNMASKED * epochs)
            optimizer.zero_grad()
            criterion(output, supervision, xent_output).backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            schedule.step()
            totals = totals + criterion.totals  # on the device, so that no step waits for it
        if RANKS > 1:
            distributed.all_reduce(totals)
        objf, _, weight, dropped = totals.tolist()
        if not weight:
            sys.exit(f"epoch {epoch + 1}: every utterance was dropped; training has diverged")
        if RANK == 0:
            progress = f"epoch {epoch + 1} of {epochs} at {time.monotonic() - started:.0f} s"
            print(f"{progress}: objective {objf / weight:.4f} a frame, {dropped:.0f} dropped", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data_dir", "lang_dir", "exp_dir"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--use-gpu", choices=["yes", "no", "optional", "wait"], default="optional")
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--srand", type=int, default=0)
    args = parser.parse_args()

    device, folders = choose_device(args.use_gpu), (args.data_dir, args.lang_dir, args.exp_dir)
    dataset = ChainDataset(*folders, max_frames=FRAMES_PER_STEP // RANKS, perturb=True, seed=args.srand)
    batches = load_batches(dataset, device)
    torch.manual_seed(args.srand * RANKS + RANK)  # DistributedDataParallel starts all from rank 0's weights
    model = encoder = Encoder(dataset.feature_dim, dataset.den_graph.num_pdfs).to(device)
    if RANKS > 1:
        has_own_gpu = (
            device.type == "cuda" and int(os.environ["LOCAL_WORLD_SIZE"]) <= torch.cuda.device_count()
        )
        distributed.init_process_group("nccl" if has_own_gpu else "gloo")
        model = DistributedDataParallel(encoder, broadcast_buffers=False)
    if RANK == 0:
        size = sum(parameter.numel() for parameter in model.parameters())
        print(f"{size:,} parameters, {len(batches)} batches, {RANKS} ranks on {device.type}", flush=True)
    train(model, ChainLoss(dataset.den_graph, OBJECTIVE), batches, args.epochs, args.srand)
    if RANK == 0:
        torch.save(encoder.cpu().state_dict(), unfinished := args.exp_dir / "encoder.pt.tmp")
        unfinished.replace(args.exp_dir / "encoder.pt")
    if RANKS > 1:
        distributed.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except ChainError as error:
        sys.exit(str(error))
