"""Checks of a node and of the network between nodes, to run before a cluster's first real job."""
