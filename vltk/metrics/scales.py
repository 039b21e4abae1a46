"""Which way each measure runs, and on what scale. Names match whole, since some end in a user's label."""

BITS = "bits_per_code"
RANKS = ("mean_rank", "t2i_median_rank", "i2t_median_rank")
LOWER_IS_BETTER = {"perplexity", "mae", "error", "length", "fid", "frechet_distance", BITS, *RANKS}
OF_PICTURES = ("inception_score", "inception_score_std", "classifier_score", "classifier_score_std")
ON_OTHER_SCALES = {*LOWER_IS_BETTER, "rsum", "cider", *OF_PICTURES}


def is_higher_better(measure: str) -> bool:
    return measure not in LOWER_IS_BETTER


def is_percentage(measure: str) -> bool:
    return measure not in ON_OTHER_SCALES
