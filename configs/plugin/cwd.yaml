defaults: [/schema/cwd@_here_, _self_]
name: cwd
_target_: cpns.engine.plugins.cwd.Cwd
weight: 0.5
