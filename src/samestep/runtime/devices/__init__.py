"""This process's device: choosing it, and using it repeatably."""
