"""Map-style datasets: choosing their order, and feeding a loader from it."""
