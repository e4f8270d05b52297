"""A model's text as HTML, each token colored by its surprise or its depth."""

import math
import unicodedata
from dataclasses import dataclass, field

from ..inference.request_state import OutputToken

PLAIN = "Nothing"
SURPRISE = "Surprise"
DEPTH = "Depth"
# A token of this many bits gets the full color.
MAX_BITS = 12
DEPTH_HUES = (210, 150, 55, 25, 330, 280)
JOINERS = "\u200c\u200d"
VIRAMA_CLASS = 9
STYLE = """
/* The reversed column keeps a long transcript scrolled to its end. */
.transcript-view { display: flex; flex-direction: column-reverse; max-height: 60vh; overflow-y: auto; }
.transcript { white-space: pre-wrap; overflow-wrap: anywhere; font-size: 1.15rem; line-height: 1.9; min-height: 9rem; }
.transcript .said { font-weight: 600; }
.transcript .notice { color: #9a3412; }
.dark .transcript .notice { color: #fdba74; }
/* A touch screen shows no title, so a tapped token shows its own. */
.transcript .token:focus::after { content: " [" attr(title) "]"; font-size: 0.8rem; }
.transcript meter { margin-inline-end: 0.5em; }
.legend { font-size: 0.9rem; }
.legend span { padding: 0 0.5em; }
"""
MAX_SHOWN_LABELS = 10


@dataclass
class TranscriptEntry:
    prompt: str
    tokens: list[OutputToken] = field(default_factory=list)
    is_chat: bool = False
    # Whether the model could not answer. `notice` then says why.
    has_failed: bool = False
    notice: str = ""
    # A classifier's probability of each label.
    label_scores: dict[str, float] = field(default_factory=dict)

    @property
    def reply(self) -> str:
        return "".join(token.text for token in self.tokens)


def escape_html(text: str) -> str:
    """Escape HTML, and the syntax of the templates that Gradio passes it through."""
    return "".join(f"&#{ord(letter)};" if letter in "<>&\"'`${}\\" else letter for letter in text)


def get_surprisal(token: OutputToken) -> float:
    return max(0.0, -(token.logprob or 0.0) / math.log(2))


def is_one_letter(before: str, after: str) -> bool:
    """Return whether the end of one text and the start of the next are drawn as one grapheme."""
    last = before[-1]
    first = after[0]
    is_conjunct = unicodedata.combining(last) == VIRAMA_CLASS and first.isalpha()
    return is_conjunct or unicodedata.category(first).startswith("M") or last in JOINERS or first in JOINERS


def group_graphemes(tokens: list[OutputToken]) -> list[list[OutputToken]]:
    """Group the tokens that share a character or a conjunct, which cannot be drawn in two colors."""
    groups: list[list[OutputToken]] = []
    unfinished: list[OutputToken] = []
    for token in tokens:
        unfinished.append(token)
        if token.text:
            if groups and is_one_letter(groups[-1][-1].text, token.text):
                groups[-1] += unfinished
            else:
                groups.append(unfinished)
            unfinished = []
    return groups


def get_surprise_color(bits: float) -> str:
    return f"hsl(20 95% 55% / {0.65 * min(1.0, bits / MAX_BITS):.2f})"


def get_depth_color(depth: int) -> str:
    return f"hsl({DEPTH_HUES[min(depth, len(DEPTH_HUES)) - 1]} 80% 55% / 0.4)"


def find_joined_start(prompt: str, reply: str) -> int:
    """Return the index in `prompt` of the grapheme that `reply` continues, or its length if there is none."""
    start = len(prompt)
    while start and reply and is_one_letter(prompt[:start], prompt[start:] or reply):
        start -= 1
    return start


def render_span(group: list[OutputToken], color_by: str, prefix: str = "") -> str:
    """Render tokens that are drawn together, after `prefix`. Their surprise is the mean, as in the legend."""
    text = escape_html(prefix + "".join(token.text for token in group))
    surprise = sum(map(get_surprisal, group)) / len(group)
    depth = max(token.depth or 0 for token in group)
    if color_by == SURPRISE:
        color = get_surprise_color(surprise)
    elif color_by == DEPTH and depth:
        color = get_depth_color(depth)
    else:
        return text
    title = f"{surprise:.1f} bits a token" + (f", depth {depth}" if depth else "")
    return f'<span class="token" tabindex="-1" style="background:{color}" title="{title}">{text}</span>'


def render_legend(tokens: list[OutputToken], color_by: str) -> str:
    if not tokens or color_by == PLAIN:
        return ""
    if color_by == SURPRISE:
        keys = {bits: get_surprise_color(bits) for bits in range(0, MAX_BITS + 1, 4)}
        label = f"{sum(map(get_surprisal, tokens)) / len(tokens):.1f} bits a token. Bits:"
    else:
        keys = {depth: get_depth_color(depth) for depth in sorted({token.depth for token in tokens if token.depth})}
        label = "Passes:" if keys else "This model does not choose its depth."
    swatches = "".join(f'<span style="background:{color}">{value}</span>' for value, color in keys.items())
    return f'<div class="legend">{label} {swatches}</div>'


def render_entry(entry: TranscriptEntry, color_by: str) -> str:
    # A browser cannot join a vowel sign to a letter in another font weight, so the letter moves into the reply.
    start = len(entry.prompt) if entry.is_chat else find_joined_start(entry.prompt, entry.reply)
    prompt = f'<span class="said">{escape_html(entry.prompt[:start])}</span>' + ("\n" if entry.is_chat else "")
    reply = "".join(
        render_span(group, color_by, "" if index else entry.prompt[start:])
        for index, group in enumerate(group_graphemes(entry.tokens))
    )
    scores = "".join(
        f'<div class="label"><meter value="{score:.3f}"></meter>{escape_html(label)} {score:.0%}</div>'
        for label, score in list(entry.label_scores.items())[:MAX_SHOWN_LABELS]
    )
    notice = f'<div class="notice" role="status">{escape_html(entry.notice)}</div>' if entry.notice else ""
    return f'<p dir="auto">{prompt}<span class="reply">{reply}</span></p>{scores}{notice}'


def render_transcript(entries: list[TranscriptEntry], color_by: str) -> str:
    blocks = "".join(render_entry(entry, color_by) for entry in entries)
    tokens = [token for entry in entries for token in entry.tokens if token.id is not None]
    return f'<div class="transcript-view"><div class="transcript">{blocks}</div></div>{render_legend(tokens, color_by)}'
