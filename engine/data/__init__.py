"""Users' files, as rows and as problems."""
