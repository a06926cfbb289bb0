defaults: [/schema/geodl@_here_, _self_]
name: geodl
_target_: cpns.engine.plugins.geodl.GeoDl
weight: 1
form: cosine
replace_less_forget: true
