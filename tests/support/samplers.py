import random


class TokenBudget:
    """A batch sampler whose batches, and whose epochs, vary in size."""

    def __init__(self, lengths, budget):
        self.lengths, self.budget = lengths, budget

    def __iter__(self):
        batch = []
        for index in random.sample(range(len(self.lengths)), len(self.lengths)):
            if sum(self.lengths[other] for other in (*batch, index)) > self.budget:
                yield batch
                batch = []
            batch.append(index)
        yield batch
