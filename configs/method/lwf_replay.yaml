defaults: [/schema/lwf_replay@_here_, _self_]
name: lwf_replay
_target_: cpns.engine.methods.distilling.LwfReplay
temperature: 2
distillation_weight: 1
