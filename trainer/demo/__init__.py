"""A whole real run on a miniature model, offline."""
