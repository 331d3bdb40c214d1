"""How a run is going, wherever its user looks: metrics.jsonl, scores, trackers and a page in the output."""
