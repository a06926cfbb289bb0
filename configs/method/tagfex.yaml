# @package _global_
defaults: [/schema/tagfex@method, /shared/tagfex@_global_, _self_]
method:
  name: tagfex
  _target_: cpns.engine.methods.tagfex.TagFex
