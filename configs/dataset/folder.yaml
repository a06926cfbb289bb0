# @package _global_
defaults: [imagenet100, _self_]
data: {dataset: folder}
