defaults: [/schema/cafeboost@_here_, _self_]
name: cafeboost
_target_: cpns.engine.plugins.cafeboost.CafeBoost
module: true
backbone_lr_ratio: 0.1
attention: true
uniform_prior: false
debias_every_task: false
less_forget_on_backbone: false
