defaults: [/schema/none@_here_, _self_]
name: none
