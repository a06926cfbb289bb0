# @package _global_
defaults: [/schema/tagfex_p@method, /shared/tagfex@_global_, _self_]
method:
  name: tagfex_p
  _target_: cpns.engine.methods.tagfex_p.PrunedTagFex
  prune_rate: 0.83
