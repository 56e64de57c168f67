def compute_score(solution_str, **_):
    """A reward that a small random model learns in a few steps."""
    return sum(character.isascii() and character.isalpha() for character in solution_str) / 12
