"""Problems, runs over them, and the statistics of the results."""
