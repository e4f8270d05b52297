"""The web UI at /, built on Gradio."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import closing
from typing import Any

import gradio as gr
from fastapi import FastAPI

from ..inference.sampling import SamplingParams
from ..preprocessing.text_mode import TextMode, get_text_mode
from ..preprocessing.words import split_final_word
from ..runtime.errors import UsageError
from .highlighting import DEPTH, PLAIN, STYLE, SURPRISE, render_transcript
from .page_session import CHAT, CLASSIFY, CONTINUE, NO_MODEL, SUGGEST, PageSession
from .served_model import ServedClassifier, ServedModel, ServedModels, require_language_model
from .worker import MAX_BATCH_SIZE, OutputStream, QueueFullError

# A frame replaces the whole transcript, so a longer one gets fewer frames.
FRAME_SECONDS = 0.05
FRAME_SECONDS_PER_CHARACTER = 5e-6
MAX_QUEUE_SIZE = 64
SUGGESTION_COUNT = 3
SEND_LABELS = {CONTINUE: "Generate", CHAT: "Generate", SUGGEST: "Suggest", CLASSIFY: "Classify"}
BUSY_LABEL = "Generating\u2026"
COLOR_HELP = (
    "Surprise: the stronger the color, the less the model expected the token. Depth: the passes that a routed model "
    "spent on it. Point at a token, or tap it, for its figures."
)


def list_tasks(served: ServedModel | ServedClassifier) -> list[str]:
    """Return what the model can do, with its default task first."""
    if isinstance(served, ServedClassifier):
        return [CLASSIFY]
    return [CHAT, CONTINUE, SUGGEST] if served.encoder.chat_format else [CONTINUE, SUGGEST]


def describe_model(served: ServedModel | ServedClassifier) -> str:
    return served.name + {CHAT: " (can chat)", CLASSIFY: " (classifier)"}.get(list_tasks(served)[0], "")


def parse_sampling_controls(
    max_tokens: int, temperature: float, top_k: int, top_p: float, repetition_penalty: float, seed: str
) -> SamplingParams:
    try:
        seed_value = int(seed) if seed.strip() else None
        return SamplingParams(
            int(max_tokens), temperature, int(top_k), top_p, repetition_penalty, seed_value, top_logprobs=0
        )
    except (ValueError, TypeError) as error:
        reason = str(error) if isinstance(error, UsageError) else "The seed and the controls must be numbers"
        raise gr.Error(reason, print_exception=False) from error


def accept_suggestion(text: str, word: str) -> str:
    context, typed = split_final_word(text)
    needs_space = not typed and context[-1:] in tuple(".,;:!?\u0964")
    return f"{context}{' ' * needs_space}{word} "


def update_view(session: PageSession, color_by: str, left: str, right: str) -> list[str]:
    session.color_by = color_by
    session.model_names = (left, right)
    return session.render_panes()


def get_send_label(task: str) -> str:
    return SEND_LABELS[task]


def clear_panes(session: PageSession) -> list[str]:
    session.transcripts.clear()
    return session.render_panes()


class PageHandlers:
    """The page's events that use the models."""

    def __init__(self, models: ServedModels) -> None:
        self.models = models

    async def send(
        self, session: PageSession, color_by: str, left: str, right: str, task: str, text: str, *controls: Any
    ) -> AsyncIterator[list[object]]:
        """Yield both panes, the text box and the button, until the models have answered."""
        if task == SUGGEST or (task != CONTINUE and not text.strip()):
            yield [gr.skip()] * 4
            return
        params = parse_sampling_controls(*controls)
        update_view(session, color_by, left, right)
        active = []
        for pane, name in enumerate(session.model_names):
            if name in self.models:
                active += filter(
                    None, [await asyncio.to_thread(session.submit, pane, self.models[name], task, text, params)]
                )
        try:
            stream = OutputStream([(entry.served.worker, entry.request) for entry in active])
        except QueueFullError as error:
            raise gr.Error(str(error), print_exception=False) from error
        with closing(stream):
            yield [*session.render_panes(), "" if task == CHAT and active else gr.skip(), BUSY_LABEL]
            async for outputs in stream:
                for index, token in outputs:
                    active[index].add_output(token)
                panes = session.render_panes()
                yield [*panes, gr.skip(), gr.skip()]
                await asyncio.sleep(FRAME_SECONDS + FRAME_SECONDS_PER_CHARACTER * sum(map(len, panes)))
        yield [gr.skip(), gr.skip(), gr.skip(), SEND_LABELS[task]]

    def suggest(self, task: str, name: str, text: str) -> list[object]:
        """Return the suggestion buttons."""
        words = []
        if task == SUGGEST:
            try:
                words = require_language_model(self.models[name]).suggester.suggest(text, SUGGESTION_COUNT)
            except UsageError as error:
                raise gr.Error(str(error), print_exception=False) from error
        padded_words = words + [""] * (SUGGESTION_COUNT - len(words))
        return [gr.update(value=word, interactive=bool(word), visible=task == SUGGEST) for word in padded_words]

    def select_task(self, task: str, left: str, right: str) -> list[str]:
        """Return the button's label and the two models, with one that can do `task` first if neither can."""
        able_names = [name for name, served in self.models.items() if task in list_tasks(served)]
        has_able_model = left in able_names or (right in able_names and task != SUGGEST)
        return [SEND_LABELS[task], left if has_able_model else able_names[0], right]


def build_sampling_controls(max_length: int, defaults: TextMode) -> list[Any]:
    with gr.Accordion("Sampling", open=False), gr.Row():
        return [
            gr.Slider(1, max_length, min(128, max_length), step=1, label="New tokens"),
            gr.Slider(0, 2, defaults.temperature, step=0.05, label="Temperature", info="0 is greedy"),
            gr.Slider(0, 200, defaults.top_k, step=1, label="Top k", info="0 is all"),
            gr.Slider(0.05, 1, 1, step=0.05, label="Top p"),
            gr.Slider(1, 2, 1, step=0.05, label="Repetition penalty"),
            gr.Textbox("", label="Seed", info="Empty gives other text each time"),
        ]


def build_web_ui(models: ServedModels) -> gr.Blocks:
    handlers = PageHandlers(models)
    first, *others = models.values()
    choices = [(describe_model(served), name) for name, served in models.items()]
    tasks = [task for task in SEND_LABELS if any(task in list_tasks(served) for served in models.values())]
    second = next((served for served in others if type(served) is type(first)), None)
    first_task = next(task for task in list_tasks(first) if second is None or task in list_tasks(second))
    example = first.example_prompt if isinstance(first, ServedModel) and first_task == CONTINUE else ""
    text_mode = get_text_mode(first.pair[0].config if isinstance(first, ServedModel) else None)

    with gr.Blocks(title="slmzoo", analytics_enabled=False) as blocks:
        session = gr.State(PageSession())
        gr.HTML("<h1>Try a small language model</h1>")
        info = "Enter sends it, and Shift+Enter starts a new line."
        text = gr.Textbox(example, label="Prompt or message", info=info, max_lines=10, autofocus=True)
        with gr.Row(elem_id="suggestions"):
            words = [gr.Button("", visible=False, min_width=80) for _ in range(SUGGESTION_COUNT)]
        with gr.Row():
            send = gr.Button(SEND_LABELS[first_task], variant="primary", min_width=80, elem_id="send")
            stop = gr.Button("Stop", min_width=80)
            clear = gr.Button("Clear", min_width=80)
        task = gr.Radio(tasks, value=first_task, label="Task")
        with gr.Row():
            with gr.Column():
                left = gr.Dropdown(choices, value=first.name, label="Model", filterable=False)
                left_pane = gr.HTML(render_transcript([], PLAIN), elem_id="left")
            with gr.Column(visible=bool(others)):
                right_name = second.name if second else NO_MODEL
                right = gr.Dropdown(
                    [*choices, ("None", NO_MODEL)], value=right_name, label="Beside it", filterable=False
                )
                right_pane = gr.HTML(render_transcript([], PLAIN), elem_id="right")
        color_by = gr.Radio([SURPRISE, DEPTH, PLAIN], value=SURPRISE, label="Color each token by", info=COLOR_HELP)
        controls = build_sampling_controls(max(served.max_length for served in models.values()), text_mode)

        panes = [left_pane, right_pane]
        view = [session, color_by, left, right]
        quiet: dict[str, Any] = {"show_progress": "hidden"}
        inputs = [*view, task, text, *controls]
        generation = gr.on([send.click, text.submit], handlers.send, inputs, [*panes, text, send], **quiet)
        gr.on([stop.click, clear.click], get_send_label, task, send, cancels=[generation], **quiet)
        clear.click(clear_panes, session, panes, **quiet)
        gr.on(
            [color_by.change, left.change, right.change], update_view, view, panes, trigger_mode="always_last", **quiet
        )
        task.change(handlers.select_task, [task, left, right], [send, left, right], **quiet).then(
            handlers.suggest, [task, left, text], words, **quiet
        )
        suggestion_triggers = [text.change, left.change, send.click]
        gr.on(suggestion_triggers, handlers.suggest, [task, left, text], words, trigger_mode="always_last", **quiet)
        for word in words:
            word.click(accept_suggestion, [text, word], text, **quiet)
    return blocks.queue(max_size=MAX_QUEUE_SIZE, default_concurrency_limit=MAX_BATCH_SIZE)


def mount_web_ui(app: FastAPI, models: ServedModels) -> Callable[[], None]:
    """Serve the page at /, and return a function that ends the connections of the open ones."""
    # Gradio's own themes fetch their fonts from another site, and their text has too little contrast.
    theme = gr.themes.Default(primary_hue="blue", font=["system-ui", "sans-serif"], font_mono=["monospace"]).set(
        button_primary_background_fill="*primary_700",
        button_primary_background_fill_hover="*primary_800",
        body_text_color_subdued="*neutral_600",
        block_info_text_color="*neutral_600",
        block_title_text_color="*neutral_700",
    )
    gr.mount_gradio_app(
        app,
        build_web_ui(models),
        "/",
        theme=theme,
        css=STYLE,
        footer_links=[],
        ssr_mode=False,
        mcp_server=False,
        enable_monitoring=False,
    )
    mounted: Any = app.routes[-1]
    return mounted.app.stop_event.set
