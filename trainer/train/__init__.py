"""What a worker does, from checked inputs to trained weights."""
