"""Media to a model's pixels: plan from metadata, cut uint8 cells to the plan, and finish them as floats."""
