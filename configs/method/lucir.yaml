defaults: [/schema/lucir@_here_, _self_]
name: lucir
_target_: cpns.engine.methods.lucir.Lucir
less_forget_weight: 5
ranking_weight: 1
margin: 0.5
hard_negatives: 2
