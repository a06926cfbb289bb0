# @package _global_
defaults: [imagenet100, _self_]
data: {dataset: imagenet1k}
memory: {total: 20000}
