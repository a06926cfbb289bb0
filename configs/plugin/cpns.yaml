defaults: [/schema/cpns@_here_, _self_]
name: cpns
_target_: cpns.engine.plugins.cpns.Cpns
lam: 2
gamma: 1
beta: 0.05
surrogate: probability
hold_delta: true
distance: kl
objective: default
intra: true
intra_replay: true
inter: true
staged: true
intra_epochs: 100
projector: {epochs: 3, optimizer: adam, lr: 1e-2, momentum: 0.95, weight_decay: 1e-5, decay: cosine_by_step}
projector_joint_lr: 1e-3
