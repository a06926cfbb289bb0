# @package _global_
plugin: {intra_epochs: 6, projector: {epochs: 1}}
