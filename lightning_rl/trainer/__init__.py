"""All glue to Lightning, and each private name of it that we use."""
