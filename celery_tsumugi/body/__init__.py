"""What runs inside a task: the attempt, its context and its time limit."""
