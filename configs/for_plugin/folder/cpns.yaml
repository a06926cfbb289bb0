# @package _global_
plugin: {intra_epochs: 3, projector: {epochs: 1}}
