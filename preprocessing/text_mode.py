"""The two kinds of text that models read: running prose, and lists with an item a line."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TextMode:
    # A list is read an item a line and character by character, and the end of each item is scored.
    is_list: bool
    # How a model is sampled unless the user says otherwise.
    temperature: float
    top_k: int


PROSE = TextMode(is_list=False, temperature=0.8, top_k=50)
# Sharpening a copy head's distribution makes each repeat likelier than the last, so the text would loop.
COPYING_PROSE = TextMode(is_list=False, temperature=1.0, top_k=200)
LIST = TextMode(is_list=True, temperature=1.0, top_k=0)


def get_text_mode(config: object) -> TextMode:
    """Return the text mode of a config, from its `character_level` and `copy_head`."""
    if getattr(config, "character_level", False):
        return LIST
    return COPYING_PROSE if getattr(config, "copy_head", False) else PROSE
