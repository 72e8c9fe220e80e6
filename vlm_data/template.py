"""A checkpoint's Jinja chat template, and what rendering a few probes tells about it."""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from os.path import commonprefix
from typing import Any

from jinja2.runtime import LoopContext
from jinja2.utils import Namespace
from transformers.utils.chat_template_utils import _compile_jinja_template

from vlm_data.errors import DataError

type Message = dict[str, Any]

_QUESTION: Message = {"role": "user", "content": "Q?"}
_ANSWER: Message = {"role": "assistant", "content": "A!"}
_THOUGHTFUL_ANSWER: Message = {"role": "assistant", "content": "<think>\nT.\n</think>\n\nA!"}


class Template:
    """
    Attributes:
        header: the text that opens every answer.
        prompts: the generation prompts that may stand before an answer. Each starts with the header.
        end_of_turn: the control token that closes an answer.
        closing: the text after the last answer's end-of-turn token.
        rewrites_answers: whether an answer reads differently once a later question follows it.
    """

    def __init__(self, source: str, variables: Mapping[str, Any], control_tokens: Sequence[str]) -> None:
        self._source = source
        self._variables = {"tools": None, "documents": None, **variables}

        asked = self.render([_QUESTION])
        prompted = [self.render([_QUESTION], True), self.render([_QUESTION], True, enable_thinking=True)]
        answered = self.render([_QUESTION, _ANSWER])
        continued = self.render([_QUESTION, _ANSWER, _QUESTION])
        start = len(commonprefix([asked, prompted[0]]))
        self.header = commonprefix([*prompted, answered, continued])[start:]
        after_answer = answered.partition(_ANSWER["content"])[2].lstrip()
        self.end_of_turn = max(filter(after_answer.startswith, control_tokens), key=len, default="")
        if len(self.header.strip()) < 2 or not self.end_of_turn:
            raise ValueError(
                "This chat template has no generation prompt, or no end-of-turn token after an answer, so answers "
                "cannot be told from questions. Pass another with chat_template=."
            )
        self.prompts = (*(text[start:] for text in prompted), self.header)
        self.closing = after_answer.removeprefix(self.end_of_turn)
        self.rewrites_answers = any(
            self.as_last_answer([], answer) not in self.render([_QUESTION, answer, _QUESTION])
            for answer in (_ANSWER, _THOUGHTFUL_ANSWER)
        )

    def render(self, messages: list[Message], add_generation_prompt: bool = False, **variables: Any) -> str:
        template, defaults = self._compiled
        scope = {**defaults, **variables, "messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            # Jinja's documented low-level call: `render` would merge the globals again each time.
            return "".join(template.root_render_func(template.new_context(scope, shared=True)))
        except Exception as error:  # a template can fail in any way
            raise DataError(f"the chat template refuses this conversation: {error}") from error

    def as_last_answer(self, system: list[Message], answer: Message) -> str:
        """`answer` as it reads at the end of a conversation, from its header up to its end-of-turn token."""
        text = self.render([*system, _QUESTION, answer])
        return text[text.rindex(self.header) :].partition(self.end_of_turn)[0]

    @cached_property
    def breaks_line_after_tag(self) -> bool:
        """Whether the template writes its own line break after an image that was a tag in the text."""
        content = [{"type": "image", "tagged": True}, {"type": "text", "text": "Q?"}]
        return "\nQ?" in self.render([{"role": "user", "content": content}])

    @cached_property
    def _compiled(self) -> tuple[Any, dict[str, Any]]:
        template = _sandbox().from_string(self._source)
        return template, {**template.globals, **self._variables}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}


@cache
def _sandbox() -> Any:
    """HF's sandboxed environment, without the checks on `a.b` that take most of a render and always end the same."""
    environment = _compile_jinja_template("").environment.overlay()
    checked_getattr = environment.getattr
    dict_attributes = frozenset(dir(dict))
    allowed: set[tuple[type, str]] = set()

    def quick_getattr(owner: Any, name: str) -> Any:
        kind = type(owner)
        if kind is dict and name not in dict_attributes:
            return owner[name] if name in owner else environment.undefined(obj=owner, name=name)
        if (kind, name) in allowed and (value := getattr(owner, name, None)) is not None:
            return value
        value = checked_getattr(owner, name)
        # Only what the sandbox has passed unchanged is remembered: not str.format, which it wraps.
        if isinstance(owner, str | LoopContext | Namespace) and value == getattr(owner, name, None):
            allowed.add((kind, name))
        return value

    environment.getattr = quick_getattr
    return environment
