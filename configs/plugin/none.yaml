defaults: [/schema/component@_here_, _self_]
name: none
