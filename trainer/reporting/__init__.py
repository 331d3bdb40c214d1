"""How a run is going, wherever its user looks: the console, metrics.jsonl, trackers and a page in the output."""
