defaults: [/schema/bic@_here_, _self_]
name: bic
_target_: cpns.engine.methods.bic.Bic
temperature: 2
reserved_share: 0.1
shift_weight: 0.05
correction: {epochs: 200, lr: 0.1, weight_decay: 0, decay: constant}
