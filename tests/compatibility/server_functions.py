"""The Python function that a server's kept folder has in its catalog."""


def shout(word: str) -> str:
    return f"{word.upper()}!"
