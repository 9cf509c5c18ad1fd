"""Rules about workers and messages: who is alive, what is lost, and who has which code."""
