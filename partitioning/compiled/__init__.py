"""Reading a compiled program: its instructions, what it holds and sends, and the integers that steer it."""
