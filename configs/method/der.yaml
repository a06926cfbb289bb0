defaults: [/schema/der@_here_, _self_]
name: der
_target_: cpns.engine.methods.der.Der
