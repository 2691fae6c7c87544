"""This process: its home folder, its signals and its terminal."""
