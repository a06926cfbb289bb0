defaults: [/schema/cscct@_here_, _self_]
name: cscct
_target_: cpns.engine.plugins.cscct.Cscct
clustering_weight: 3
transfer_weight: 1.5
temperature: 2
