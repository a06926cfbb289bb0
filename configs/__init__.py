"""The settings: their types and checks, the presets, and how a command line composes them."""
