"""Document boundaries in packed sequences. A document ends in end-of-text, and may span sequences."""

import numpy as np

from ds_lowrank.data.spec import PADDING


def get_document_lengths(batch: np.ndarray, end_of_text: int) -> list[list[int]]:
    """Return the token count of each document in each sequence of `batch` [batch_size, seq_len]."""
    return [np.diff([0, *np.flatnonzero(ids[:-1] == end_of_text) + 1, len(ids)]).tolist() for ids in batch]


def make_labels(batch: np.ndarray, end_of_text: int | None) -> np.ndarray:
    """Return unshifted labels for `batch`. With `end_of_text`, each token that follows one becomes PADDING."""
    if end_of_text is None:
        return batch
    labels = batch.copy()
    labels[:, 1:][batch[:, :-1] == end_of_text] = PADDING
    return labels
