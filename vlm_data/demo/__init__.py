"""`vlm-data demo`: a dataset and a model made on the spot, trained through the real pipeline."""
