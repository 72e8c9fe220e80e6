"""Which of a record's fields hold its messages. Each format is told by its field names alone."""

import re
from collections.abc import Mapping
from typing import Any

from vlm_data.errors import DataError
from vlm_data.formats.listed import MEDIA_KEYS
from vlm_data.formats.turns import REASONING_KEYS, require_few_turns, role_name, role_of
from vlm_data.formats.values import as_list, is_empty, one_of, structured

type Messages = list[Any]

_QUESTIONS = ("query", "prompt", "question", "problem", "input")
_REPLIES = ("output", "response", "completion")
_ANSWERS = (*_REPLIES, "answer", "solution")
_CHOSEN = ("chosen", "chosen_messages", "chosen_response", "preferred_output")
_REJECTED = ("rejected", "rejected_messages", "rejected_response", "non_preferred_output")
_PAIR_KEYS = frozenset({*_CHOSEN, *_REJECTED, "rejected_images", "rejected_videos"})
_PROMPT_NOTES = ("context", "choices", "options", "hint", "passage", "b")  # a question is not whole without them
TEXT_KEYS = _PAIR_KEYS | {*_QUESTIONS, *_ANSWERS, "messages", "conversations", "instruction", "text", "system", "tools"}
# An answer alone is a document. Beside any other field, that may be its question.
_CAPTION_KEYS = frozenset({*_ANSWERS, *MEDIA_KEYS, "id", "file_name", "width", "height"})
_EXCHANGES = (("human", "assistant"), ("user", "assistant"), ("human", "gpt"), ("input", "output"))
_WRITTEN_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
_WRITTEN_ROLE = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt)["']""", re.IGNORECASE)
_WRITTEN_PAIR = re.compile(r'\s*\{.*"rejected"\s*:', re.DOTALL)
_INFO_KEYS = {"file_name", "hf_hub_url"}
_OWN_FUNCTION = "Give the dataset a function that makes messages of it, as convert=."


def find_messages(record: Mapping[str, Any]) -> tuple[Messages, Messages | None]:
    """The messages, and those of the rejected side if the record is a preference pair."""
    listed = _listed(record)
    if not _PAIR_KEYS.isdisjoint(record) and not all(is_empty(record.get(key)) for key in _PAIR_KEYS):
        return _pair(record, listed)
    if listed is not None:
        # An "answer" or "solution" beside them is the key that a reward is checked against.
        if len(record) > 1 and listed and role_of(listed[-1]) != "assistant" and one_of(record, _REPLIES):
            return listed + (_answer(record) or []), None
        return listed, None
    prompt, answer = _prompt(record), _answer(record)
    if answer is None:
        return _document(record, prompt), None
    if not prompt and not all(key in _CAPTION_KEYS or is_empty(value) for key, value in record.items()):
        raise DataError(f"it has an answer but no question. Its keys are {list(record)!r:.200}. {_OWN_FUNCTION}")
    return prompt + answer, None


def _listed(record: Mapping[str, Any]) -> Messages | None:
    if (value := one_of(record, ("messages", "conversations")) or one_of(record, ("conversation", "texts"))) is None:
        return None
    if not is_empty(record.get("history")):
        raise DataError('the record has both "history" and a list of messages. Put the history into that list.')
    entries = as_list(structured(value, "the list of messages"))
    if "texts" in record and all(entry is None or isinstance(entry, str) for entry in entries):
        return _interleaved(entries, as_list(record.get("images")))
    return entries if not entries or role_name(entries[0]) else _exchanges(entries)


def _exchanges(entries: list[Any]) -> Messages:
    """Questions and answers in pairs, as `history` and some ShareGPT files have them."""
    require_few_turns(len(entries))
    messages = []
    for entry in entries:
        if isinstance(entry, Mapping) and not role_name(entry):
            messages += [_message("system", entry["system"])] if entry.get("system") else []
            given = (names for names in _EXCHANGES if all(entry.get(name) is not None for name in names))
            entry = [entry[name] for name in next(given, ())] or entry
        if isinstance(entry, list | tuple) and len(entry) == 2:
            messages += [_message("user", entry[0]), _message("assistant", entry[1])]
        else:
            messages.append(entry)  # a message, or else reading it says what is wrong
    return messages


def _interleaved(texts: list[str | None], images: list[Any]) -> Messages:
    """OBELICS has two lists, each with nulls where the other has an entry."""
    if len(texts) != len(images) or any(
        (text is None) == (image is None) for text, image in zip(texts, images, strict=True)
    ):
        raise DataError(f'"texts" must take turns with "images", each null where the other is not. {_OWN_FUNCTION}')
    parts: list[Any] = []
    for text in texts:
        parts += ["\n\n", text] if text and parts and isinstance(parts[-1], str) else [text or {"type": "image"}]
    return [_message("assistant", parts)]


def _prompt(record: Mapping[str, Any]) -> Messages:
    if instruction := record.get("instruction"):
        # Some datasets add the whole of the prompt that they built around the instruction.
        is_repeat = isinstance(instruction, str) and instruction in str(record.get("prompt"))
        rest = one_of(record, ["context", *(key for key in _QUESTIONS if key != "prompt" or not is_repeat)])
        if not isinstance(instruction, str) or not isinstance(rest or "", str):
            raise DataError('"instruction" and "input" must be text.')
        question = f"{instruction}\n{rest}" if rest else instruction
    else:
        question = one_of(record, _QUESTIONS)
    if question is None:
        return []
    for key in _PROMPT_NOTES[bool(instruction) :]:
        if not is_empty(record.get(key)):
            raise DataError(f'it is not known where "{key}" goes in the question. {_OWN_FUNCTION}')
    history = _exchanges(as_list(structured(record.get("history"), '"history"')))
    return history + _given(_as_messages(question, "user", "prompt" in record))


def _answer(record: Mapping[str, Any]) -> Messages | None:
    answer = one_of(record, _ANSWERS)
    answer = str(answer) if type(answer) in (int, float) else answer
    if answer is None and not any(record.get(key) == "" for key in _ANSWERS if isinstance(record.get(key), str)):
        return None
    *earlier, last = _as_messages("" if answer is None else answer, "assistant", "completion" in record)
    if reasoning := one_of(record, REASONING_KEYS):
        last = {**last, "reasoning_content": reasoning}
    return [*earlier, last]


def _document(record: Mapping[str, Any], prompt: Messages) -> Messages:
    keys = f"Its keys are {list(record)!r:.200}."
    if prompt:
        raise DataError(f"it has a question but no answer, so there is nothing to train on. {keys} {_OWN_FUNCTION}")
    if (text := one_of(record, ("text", "caption"))) is None:
        is_blank = "" in (record.get("text"), record.get("caption"))
        raise DataError("its text is empty." if is_blank else f"{_what_it_is(record)} {keys}")
    if "question_id" in record:
        raise DataError("it is not training data, but one question or answer of an evaluation set.")
    if isinstance(text, str) and _WRITTEN_PAIR.match(text):
        raise DataError(f"its text is a preference pair, written as JSON. {_OWN_FUNCTION}")
    if "label" in record:
        raise DataError(f'it is text with a class "label", and has no answer to train on. {_OWN_FUNCTION}')
    return _as_messages(text, "assistant", False)


def catalog_of(record: Mapping[str, Any]) -> str | None:
    """For a record in no known format, the trainer whose list of datasets it is."""
    entry_keys = {key for entry in record.values() if isinstance(entry, Mapping) for key in entry}
    return "InternVL" if "annotation" in entry_keys else "LLaMA-Factory" if entry_keys & _INFO_KEYS else None


def _what_it_is(record: Mapping[str, Any]) -> str:
    if trainer := catalog_of(record):
        opener = "from_internvl_meta" if trainer == "InternVL" else "from_dataset_info"
        return f"it is not training data, but {trainer}'s list of datasets. Open it with vlm_data.{opener}."
    return f"the record is in no known format. {_OWN_FUNCTION}"


def _pair(record: Mapping[str, Any], listed: Messages | None) -> tuple[Messages, Messages]:
    given = [one_of(record, names) for names in (_CHOSEN, _REJECTED)]
    chosen, rejected = (None if side is None else _as_messages(side, "assistant", True) for side in given)
    prompt = _prompt(record) if listed is None else listed
    if chosen is None:  # ms-swift: the record's own answer is the chosen one
        whole = prompt + ((listed is None and _answer(record)) or [])
        asked = max((count + 1 for count, message in enumerate(whole) if role_of(message) == "user"), default=0)
        prompt, chosen = whole[:asked], whole[asked:]
        if not chosen:
            raise DataError("it has a rejected answer but no chosen one.")
    if rejected is None and one_of(record, ("rejected_images",)) is one_of(record, ("rejected_videos",)) is None:
        raise DataError("it has a chosen answer but no rejected one.")
    return _after(prompt, chosen), _after(prompt, rejected or chosen)


def _after(prompt: Messages, side: Messages) -> Messages:
    if role_of(side[0]) in ("system", "user"):  # it repeats the prompt, or has its own
        if len(prompt) > 1 and side[0] != prompt[0] and side[0] == prompt[-1]:
            return prompt + side[1:]
        has_no_system = role_of(side[0]) == "user"
        return [message for message in prompt[:has_no_system] if role_of(message) == "system"] + side
    if not prompt or role_of(prompt[-1]) == "assistant":
        raise DataError(f"the chosen and rejected answers must follow a question. {_OWN_FUNCTION}")
    return prompt + side


def _as_messages(value: Any, role: str, may_be_written: bool) -> Messages:
    """Content, a message or several. In some fields of a CSV file, several are written into one string."""
    if may_be_written and isinstance(value, str) and _WRITTEN_MESSAGES.match(value) and _WRITTEN_ROLE.search(value):
        value = structured(value, "a list of messages")
    if all(map(role_name, entries := as_list(value))):
        return entries
    if len(entries) > 1 and all(isinstance(entry, str) for entry in entries):
        raise DataError(f"it has a list of {len(entries)} texts where one should be. {_OWN_FUNCTION}")
    return [_message(role, value)]


def _given(prompt: Messages) -> Messages:
    """Answers inside a prompt are not trained."""
    return [{**message, "loss": False} if role_of(message) == "assistant" else message for message in prompt]


def _message(role: str, content: Any) -> dict[str, Any]:
    return {"role": role, "content": content}
