"""What users' data code holds, and what changes it."""
