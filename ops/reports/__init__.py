"""What users are told about a model: as data, text and HTML."""
