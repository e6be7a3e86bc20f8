"""The memory that kNN needs beyond its features, on a bank of a million: python -m benchmarks.knn_memory"""

import time

import torch

from benchmarks.peers.measure import peak_mb
from tutee.evaluation.knn import knn_rankings


def main():
    bank, queries, labels = torch.randn(1_000_000, 384), torch.randn(2048, 384), torch.randint(1000, (1_000_000,))
    before, start = peak_mb("cpu"), time.perf_counter()
    knn_rankings(bank, labels, queries, 1000)
    extra, seconds = peak_mb("cpu") - before, time.perf_counter() - start
    print(f"{extra:.0f} MB above {bank.nbytes / 2**20:.0f} MB of features, in {seconds:.0f} s")


if __name__ == "__main__":
    main()
