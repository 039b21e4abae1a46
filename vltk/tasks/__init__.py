"""What a model can be scored on."""

TASKS = {
    "pretraining": "The model's own objectives, and retrieval if it can rank",
    "retrieval": "Zero-shot recall at 1, 5 and 10, from text to image and back",
}
