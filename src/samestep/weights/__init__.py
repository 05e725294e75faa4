"""The one reader and writer of weight files: plain ones, transformers' and peft's."""
