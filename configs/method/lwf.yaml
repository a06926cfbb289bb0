defaults: [/schema/lwf@_here_, _self_]
name: lwf
_target_: cpns.engine.methods.distilling.Lwf
temperature: 2
distillation_weight: 3
