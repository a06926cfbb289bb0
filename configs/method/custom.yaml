defaults: [/schema/custom@_here_, _self_]
name: custom
_target_: ???
