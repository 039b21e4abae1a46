"""The files of the artifacts that have no shards."""

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
LAST_WEIGHTS = "model.safetensors"
BEST_WEIGHTS = "best.safetensors"
AVERAGE_WEIGHTS = "average.safetensors"  # only with a moving average
METRICS = "metrics.parquet"
CHECKPOINT = "checkpoint.safetensors"  # only while the run is incomplete
MODEL_FILES = (CONFIG, TOKENIZER, LAST_WEIGHTS, BEST_WEIGHTS, METRICS)

SCORES = "scores.json"
PREDICTIONS = "predictions.parquet"
SCORES_FILES = (SCORES, PREDICTIONS)

COMPARISON = "comparison.json"
