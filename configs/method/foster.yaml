defaults: [/schema/foster@_here_, _self_]
name: foster
_target_: cpns.engine.methods.foster.Foster
alignment_betas: [0.96]
compression_beta: 0.97
compression_epochs: ${train.later.epochs}
temperature: 2
