"""Times shapesafe against its peers, with one harness and a suite for each feature."""
