"""Reading a compiled program: what it holds and sends, and a replay that gives its time."""
