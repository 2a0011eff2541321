"""Conversions between logits, log-odds and probabilities."""

import numpy as np

from rocflow.parallel import make_chunks, map_parallel
from rocflow.records import FloatArray
from rocflow.stats.kernels.jit import LARGE_SCORE_COUNT

_CHUNK_SIZE = 2**16  # logits that one thread converts at a time


def compute_sigmoid(log_odds: FloatArray) -> FloatArray:
    """Return the float64 probabilities `1 / (1 + exp(-log_odds))`, with no overflow warning."""
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-log_odds.astype(float, copy=False))))


def compute_logit(probabilities: FloatArray) -> FloatArray:
    """Return the log-odds `log(p / (1 - p))` of `probabilities`."""
    return np.asarray(np.log(probabilities / (1 - probabilities)))


def compute_softmax_log_odds(logits: FloatArray) -> FloatArray:
    """Return the log-odds of the row-wise softmax of `logits`, of shape (rows, classes).

    Each element is its logit minus the log-sum-exp of the other logits in its row.
    """
    log_odds = np.empty(logits.shape)

    def convert_chunk(chunk: slice) -> None:
        block = np.clip(logits[chunk].astype(float), -1e300, 1e300)  # inf - inf would be NaN
        if block.shape[1] == 2:
            log_odds[chunk] = block - block[:, ::-1]
            return
        # Sum in sorted order, so that rows whose logits are permutations of each other stay tied.
        sorted_logits = np.sort(block, axis=1)
        largest = sorted_logits[:, -1:]
        second_largest = sorted_logits[:, -2:-1]
        tail_sum = np.exp(sorted_logits[:, :-1] - second_largest).sum(axis=1, keepdims=True)
        block -= largest
        with np.errstate(divide="ignore"):
            log_sum_others = np.log(1 + tail_sum * np.exp(second_largest - largest) - np.exp(block))
        # For the largest logit, that subtraction would suffer catastrophic cancellation.
        largest_log_odds = largest - second_largest - np.log(tail_sum)
        log_odds[chunk] = np.where(block == 0, largest_log_odds, block - log_sum_others)

    chunks = make_chunks(len(logits), _CHUNK_SIZE // logits.shape[1])
    thread_count = None if logits.size >= LARGE_SCORE_COUNT else 1
    list(map_parallel(convert_chunk, chunks, thread_count))
    return log_odds
