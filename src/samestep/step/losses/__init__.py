"""What a loss function returns, how it is weighted, and what a step reports."""
