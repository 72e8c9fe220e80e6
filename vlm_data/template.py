"""A checkpoint's Jinja chat template, and what rendering a few probes tells about it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from os.path import commonprefix
from types import BuiltinMethodType
from typing import Any

from jinja2.runtime import LoopContext
from jinja2.utils import Namespace

from vlm_data.errors import DataError

type Message = dict[str, Any]

_MOST_VARIANTS = 64
_JINJAS_OWN = {"_loop_vars", "_block_vars"}  # keywords that it adds to calls
_FIXED_VARIABLES = ("_token", "own_bos", "messages", "tools", "add_generation_prompt")
_SYSTEM: Message = {"role": "system", "content": "S;"}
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
        knows_tools, knows_reasoning: whether it reads a message's "tool_calls" and "reasoning_content".
    """

    def __init__(self, source: str, variables: Mapping[str, Any], control_tokens: Sequence[str]) -> None:
        self._source = source
        self._variables = {"tools": None, "documents": None, **variables}
        self._control_tokens, self._variants = control_tokens, dict[str, Template]()
        self.knows_tools, self.knows_reasoning = "tool_calls" in source, "reasoning_content" in source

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

    def with_variables(self, variables: Mapping[str, Any]) -> Template:
        """For a record with its own. They may move the generation prompt's end, so it is probed again."""
        if (key := repr(variables)) not in self._variants:
            if fixed := [name for name in variables if name.endswith(_FIXED_VARIABLES)]:
                raise DataError(f'a record cannot set the template variable "{fixed[0]}".')
            if len(self._variants) == _MOST_VARIANTS:
                self._variants.clear()
            with suppress(ValueError):
                variant = Template(self._source, {**self._variables, **variables}, self._control_tokens)
                if (variant.header, variant.end_of_turn) == (self.header, self.end_of_turn):
                    self._variants[key] = variant
        if key not in self._variants:
            raise DataError(f"with the variables {key:.100}, the chat template fails or marks its turns differently.")
        return self._variants[key]

    @cached_property
    def default_system(self) -> str:
        """What it writes where a conversation has no system turn."""
        before, _, after = self.render([_SYSTEM, _QUESTION]).partition(_SYSTEM["content"])
        plain = self.render([_QUESTION])
        return plain[len(before) :].removesuffix(after) if plain.startswith(before) and plain.endswith(after) else ""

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
        template = _compile(self._source)
        return template, {**template.globals, **self._variables}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}


@lru_cache(maxsize=16)
def _compile(source: str) -> Any:
    return _sandbox().from_string(source)


@cache
def _sandbox() -> Any:
    """HF's sandboxed environment, without those checks on `a.b` and `a.b()` that always end the same."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment = _compile_jinja_template("").environment.overlay()
    checked_getattr, checked_call = environment.getattr, environment.call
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

    def quick_call(context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is BuiltinMethodType and type(function.__self__) is str and not kwargs.keys() - _JINJAS_OWN:
            return function(*args)
        return checked_call(context, function, *args, **kwargs)

    environment.getattr, environment.call = quick_getattr, quick_call
    return environment
