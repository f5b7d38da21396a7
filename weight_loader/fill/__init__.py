"""load_into: which stored tensor goes to which of a model's, the checks, and then the writes."""
