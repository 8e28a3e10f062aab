"""From block ids to prompt text of a known length."""
