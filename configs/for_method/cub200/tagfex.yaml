# @package _global_
# Our addition: the official TagFex is reported to reach a non-finite loss on CUB's second task.
train: {clip_norm: 5.0}
