# The defaults of RuntimeSettings, in schema.py.
