"""Trees of reasoning steps: the API that algorithms use, the algorithms, and voting."""
