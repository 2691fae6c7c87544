"""A resumable run over problems, its summary, comparisons and the report."""
