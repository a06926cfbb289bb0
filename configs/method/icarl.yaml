defaults: [/schema/icarl@_here_, _self_]
name: icarl
_target_: cpns.engine.methods.distilling.Icarl
temperature: 2
distillation_weight: 1  # β·T² with β = 0.25
