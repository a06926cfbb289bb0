# @package _global_
plugin: {intra_epochs: 4, projector: {epochs: 1}, joint_epochs: 12}
