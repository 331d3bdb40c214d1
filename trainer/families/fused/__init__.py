"""The parts from which families build faster equivalents of their layers. They need Triton."""
