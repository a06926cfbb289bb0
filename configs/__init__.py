"""Every number of every recipe: YAML files behind the typed schemas of `schema.py`."""
