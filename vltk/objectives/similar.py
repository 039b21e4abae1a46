"""Hard negatives that need no model: wrong captions that share rare words with the right one."""

import numpy as np

from vltk.batches.loader import Batch

TOO_ALIKE = 0.5  # a caption with this TF-IDF cosine may well be true of the image too


def similar_scores(batch: Batch, share: float) -> np.ndarray:
    """[images, texts of the global batch]. For `share` of the images, the most similar text scores highest.

    For the others, and where every text is too alike, a random one does.
    """
    lots = batch.draws.uniform("similar text", batch.places[:, None], np.arange(len(batch.image_ids)))
    cosines = tfidf_cosines(batch)
    is_hard = batch.draws.uniform("similar", batch.places)[:, None] < share
    return np.where(is_hard & (cosines < TOO_ALIKE), 1 + cosines + 1e-6 * lots, lots)


def tfidf_cosines(batch: Batch) -> np.ndarray:
    """[images, texts]: of each image's own text with every text. The documents are the global batch's."""
    layout, (tokens, columns) = batch.text.layout, np.unique(batch.tokens, return_inverse=True)
    vectors = np.zeros((len(layout), len(tokens)))
    np.add.at(vectors, (layout.owners, columns), 1)
    vectors *= np.log(len(layout) / np.count_nonzero(vectors, axis=0))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    return vectors[batch.places] @ vectors.T
