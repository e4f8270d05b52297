"""One visitor's state in the web UI: a transcript for each pane and model."""

from dataclasses import dataclass, field

from ..inference.request_state import OutputToken, RequestState
from ..inference.sampling import SamplingParams
from ..preprocessing.chat_messages import ChatMessage
from ..runtime.errors import UsageError
from ..runtime.formatting import format_count
from .highlighting import SURPRISE, TranscriptEntry, render_transcript
from .served_model import ServedClassifier, ServedModel, require_classifier, require_language_model

CONTINUE = "Continue a text"
CHAT = "Chat"
SUGGEST = "Suggest words"
CLASSIFY = "Classify"
NO_MODEL = ""


@dataclass
class ActiveRequest:
    served: ServedModel
    request: RequestState
    entry: TranscriptEntry

    def add_output(self, token: OutputToken) -> None:
        self.entry.tokens.append(OutputToken(None, token.text) if token.is_eos else token)
        if token.finish_reason == "length" and self.request.prompt.max_new_tokens != self.request.params.max_new_tokens:
            notice = f"The text has reached this model's context of {self.served.max_length:,} tokens."
            self.entry.notice = f"{self.entry.notice} {notice}".strip()


@dataclass
class PageSession:
    """A running generation reads the same object, so it sees a change of color or model at once."""

    color_by: str = SURPRISE
    model_names: tuple[str, str] = (NO_MODEL, NO_MODEL)
    transcripts: dict[tuple[int, str], list[TranscriptEntry]] = field(default_factory=dict)

    def render_panes(self) -> list[str]:
        return [render_transcript(self.transcripts.get(key, []), self.color_by) for key in enumerate(self.model_names)]

    def submit(
        self, pane: int, served: ServedModel | ServedClassifier, task: str, text: str, params: SamplingParams
    ) -> ActiveRequest | None:
        """Add `text` to the transcript. Return its request, or None if it has been answered or has a notice."""
        previous_entries = self.transcripts.get((pane, served.name), []) if task == CHAT else []
        history = [entry for entry in previous_entries if entry.is_chat and not entry.has_failed]
        entry = TranscriptEntry(text, is_chat=task == CHAT)
        self.transcripts[pane, served.name] = [*history, entry]
        try:
            if task == CLASSIFY:
                entry.label_scores = require_classifier(served).classifier.classify([text])[0].scores
                return None
            served = require_language_model(served)
            if task != CHAT:
                return ActiveRequest(
                    served, RequestState(served.pair, served.encoder.encode_text(text, params), params), entry
                )
            messages = []
            for exchange in history:
                messages += [ChatMessage("user", exchange.prompt), ChatMessage("assistant", exchange.reply)]
            messages.append(ChatMessage("user", text))
            kept_messages = served.encoder.truncate_history([], messages, params)
            if dropped_count := len(messages) - len(kept_messages):
                dropped = format_count(dropped_count, "message")
                entry.notice = f"The chat exceeds this model's context, so it did not read the first {dropped}."
            prompt = served.encoder.encode_messages(kept_messages, params)
            return ActiveRequest(served, RequestState(served.pair, prompt, params), entry)
        except UsageError as error:
            entry.has_failed = True
            entry.notice = str(error)
            return None
