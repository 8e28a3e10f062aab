"""Read general data sets: finished conversations, lists of prompts and tables of requests."""
