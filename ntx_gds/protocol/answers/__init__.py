"""These modules constrain and start an answer, and parse its text. Start at chat_answer.py."""
