"""Each file here is one command. It parses the arguments, makes one call and prints the result."""
