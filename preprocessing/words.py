"""What counts as a word, for suggestions and their evaluation."""

import regex

# A word starts with a letter or a digit. Vowel signs, viramas and joiners belong to the letters before them.
WORD_CHARACTER = r"[\p{L}\p{M}\p{N}\u200c\u200d]"
WORD = regex.compile(rf"[\p{{L}}\p{{N}}]{WORD_CHARACTER}*")
WORD_CHARACTERS = regex.compile(rf"{WORD_CHARACTER}*")
FINAL_WORD = regex.compile(rf"(?r)[\p{{L}}\p{{N}}]{WORD_CHARACTER}*\Z")
# A Devanagari vowel sign or virama that follows no consonant is drawn on a dotted circle.
BROKEN_CLUSTER = regex.compile(
    r"(?V1)(?<![\p{InSC=Consonant}\p{InSC=Nukta}\u200c\u200d])[\p{Devanagari}&&[\p{InSC=Vowel_Dependent}\p{InSC=Virama}]]"
)


def split_final_word(text: str) -> tuple[str, str]:
    """Return the text before the word that `text` ends in, and that word, which may be empty."""
    match = FINAL_WORD.match(text)
    start = match.start() if match else len(text)
    return text[:start], text[start:]
