"""What `pretrain` and `finetune` share: their options, their inputs, and the course of a run."""
