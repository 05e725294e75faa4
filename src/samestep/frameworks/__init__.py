"""What the parts for transformers, Lightning and Accelerate share."""
