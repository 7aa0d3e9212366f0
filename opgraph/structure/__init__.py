"""What can be read off a graph without running it: its layers, chunks and lifetimes."""
