"""What each step sees, as arithmetic on the seed and the step. Imports no torch."""
