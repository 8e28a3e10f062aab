"""This package implements --check-answers, which asks the server to recall codes from a text.

Replies are never compared word for word, because a healthy server's differ from batch to batch.
`questions` writes the prompts, `asker` sends one, and `check` says when, and judges the replies.
"""
