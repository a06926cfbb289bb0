defaults: [/schema/finetune@_here_, _self_]
name: finetune
_target_: cpns.engine.methods.single.Finetune
