"""What a run keeps in its output: checkpoints' manifests, its record and its lease."""
