"""What runs inside the sandbox. It has the standard library alone, and is mounted there under another name."""
